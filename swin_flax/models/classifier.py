"""The multi-stream classifier: an encoder for each stream, conditioning, fusion and a head."""

import collections
import itertools
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from swin_flax.models.architecture import SHARED_ENCODER, Architecture
from swin_flax.models.backbone import Backbone, Images
from swin_flax.models.film import FiLM
from swin_flax.models.fusion import build_fusion
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import LayerNorm, Linear, OpsModule, derive_key
from swin_flax.models.registry import build_backbone, is_transformer
from swin_flax.models.stacking import STREAM_SEPARATOR
from swin_flax.models.temporal import TemporalEncoder
from swin_flax.models.zoom import zoom_center

Crops = UInt8[Array, "batch height width channels"]
Features = Float[Array, "batch features"]
Logits = Float[Array, "batch classes"]
# One gray level, so that normalization does not amplify the noise of a uniform crop.
MIN_STD = 1 / 255
_FUSION_KEY_INDEX = 2**16


class ClassifierHead(OpsModule):
    """LayerNorm, any hidden layers, and the logits."""

    def __init__(self, in_features: int, architecture: Architecture, init: Initializer) -> None:
        super().__init__()
        dims = [in_features, *architecture.hidden] if architecture.head == "mlp" else [in_features]
        self.activation = architecture.head_activation
        self.norm = LayerNorm(in_features, init)
        self.hidden = nnx.List([Linear(a, b, init, std=a**-0.5) for a, b in itertools.pairwise(dims)])
        self.dropout = nnx.Dropout(architecture.dropout)
        self.output = Linear(dims[-1], architecture.num_classes, init)

    def __call__(self, x: Features, key: PRNGKeyArray | None) -> Logits:
        x = self.norm(x)
        if not self.hidden:
            x = self.dropout(x, rngs=key)
        for index, layer in enumerate(self.hidden):
            x = jax.nn.relu(layer(x)) if self.activation == "relu" else self.ops.apply_gelu(layer(x))
            x = self.dropout(x, rngs=derive_key(key, index))
        return self.output(x)


class Classifier(nnx.Module):
    """Maps uint8 crops, or windows of feature rows, and an index into `architecture.condition.values` to logits.

    Args:
        architecture: The streams, backbone, fusion and head.
        rngs: With None, the tensors are abstract: they have shapes and no values.
        dtype: Of the encoders' activations. The other layers compute in float32.
        remat: Whether the backward pass recomputes each block's activations.
        random_encoders: With False, only the encoders stay abstract, for pretrained weights.
    """

    def __init__(
        self,
        architecture: Architecture,
        *,
        rngs: nnx.Rngs | None,
        dtype: DTypeLike = jnp.float32,
        remat: bool = False,
        random_encoders: bool = True,
    ) -> None:
        self.streams = tuple(architecture.streams)
        self.encoder_names = tuple(SHARED_ENCODER if architecture.shared_encoder else name for name in self.streams)
        self.is_stacked = False
        self.normalization = architecture.normalisation
        self.zooms = tuple(map(architecture.get_zoom, self.streams))
        self.conditioning, self.condition_count = architecture.conditioning, len(architecture.condition.values)
        sizes, encoder_rngs = architecture.encoder_sizes, rngs if random_encoders else None
        build = partial(build_backbone, rngs=encoder_rngs, dtype=dtype, drop_path=architecture.drop_path, remat=remat)
        self.is_temporal = architecture.sequence is not None
        encoders: dict[str, Backbone] = {
            name: TemporalEncoder(architecture, encoder_rngs, dtype)
            if self.is_temporal
            else build(architecture.backbone, size)
            for name, size in sizes.items()
        }
        self.encoders = nnx.Dict(encoders)
        num_features = self.get_encoder(self.streams[0]).num_features
        # Conditioning has its own draw, so that one seed gives the other layers the same weights with and without it.
        init, condition_init = Initializer(), Initializer()
        self.fusion = build_fusion(architecture.fusion, len(self.streams), num_features, init, rngs)
        head_features = self.fusion.num_features * (2 if self.conditioning == "concat" else 1)
        self.head = ClassifierHead(head_features, architecture, init)
        if self.conditioning == "film":
            self.film = FiLM(self.condition_count, len(self.streams), num_features, condition_init)
        elif self.conditioning == "concat":
            # A stored tensor name, whatever the attribute.
            self.gender_embedding = condition_init.create_param(self.condition_count, self.fusion.num_features, std=1.0)
        if rngs is not None:
            init.initialize_variables(rngs)
            if self.conditioning != "none":
                condition_init.initialize_variables(rngs)

    def stack_encoders(self) -> None:
        """Makes transformers of one image size run as one batched computation. The classifier must be abstract.

        `stacking.stack_tensors` then converts a state dict to this classifier's tensors. CNNs stay separate, because
        stacking would turn their convolutions into slower grouped ones.
        """
        self.is_stacked = is_transformer(self.get_encoder(self.streams[0]).options.name)
        groups = collections.defaultdict(list)
        for name, encoder in self.encoders.items() if self.is_stacked else ():
            groups[encoder.options.image_size].append(name)
        for names in (names for names in groups.values() if len(names) > 1):
            stacked_name, (encoder, *_) = STREAM_SEPARATOR.join(names), [self.encoders.pop(name) for name in names]
            for _, variable in nnx.to_flat_state(nnx.state(encoder)):
                variable.set_value(jax.ShapeDtypeStruct((len(names), *variable.shape), variable.dtype))
            self.encoders[stacked_name] = encoder
            self.encoder_names = tuple(stacked_name if name in names else name for name in self.encoder_names)

    def get_encoder(self, stream: str) -> Backbone:
        return self.encoders[self.encoder_names[self.streams.index(stream)]]

    def normalize_images(self, stream: str, images: Crops) -> Images:
        if self.is_temporal:  # Its encoder holds the statistics.
            return images
        x = zoom_center(images.astype(jnp.float32) / 255, self.zooms[self.streams.index(stream)])
        if self.normalization == "per_crop":
            x = x - x.mean(axis=(1, 2, 3), keepdims=True)
            x = x / (jnp.sqrt((x * x).mean(axis=(1, 2, 3), keepdims=True)) + MIN_STD)
        if x.shape[-1] == 1:
            x = jnp.concatenate([x, x, x], axis=-1)
        if self.normalization == "pretrained":
            x = (x - jnp.asarray(self.get_encoder(stream).mean)) / jnp.asarray(self.get_encoder(stream).std)
        return x

    def encode(self, images: Mapping[str, Crops], key: PRNGKeyArray | None = None) -> dict[str, Features]:
        """The pooled features of each stream."""
        features: dict[str, Features] = {}
        for name, encoder in self.encoders.items():
            indices = [index for index, encoder_name in enumerate(self.encoder_names) if encoder_name == name]
            streams = [self.streams[index] for index in indices]
            inputs = [self.normalize_images(stream, images[stream]) for stream in streams]
            if self.is_stacked and len(streams) > 1:
                graph, state = nnx.split(encoder)
                outputs = jax.vmap(
                    lambda state, x, index, graph=graph: nnx.merge(graph, state)(x, derive_key(key, index)),
                    in_axes=(None if name == SHARED_ENCODER else 0, 0, 0),
                )(state, jnp.stack(inputs), np.array(indices))
            else:
                outputs = [encoder(x, derive_key(key, index)) for x, index in zip(inputs, indices, strict=True)]
            features.update(zip(streams, outputs, strict=True))
        return features

    def fuse_features(
        self, features: Mapping[str, Features], condition: Int[Array, " batch"], key: PRNGKeyArray | None = None
    ) -> Features:
        """Applies FiLM and the fusion to the result of `encode`."""
        x = jnp.stack([features[stream] for stream in self.streams], axis=1).astype(jnp.float32)
        if self.conditioning == "film":
            x = self.film(x, jax.nn.one_hot(condition, self.condition_count))
        return self.fusion(x, derive_key(key, _FUSION_KEY_INDEX))

    def classify(
        self, features: Mapping[str, Features], condition: Int[Array, " batch"], key: PRNGKeyArray | None = None
    ) -> Logits:
        x = self.fuse_features(features, condition, key)
        if self.conditioning == "concat":
            one_hot = jax.nn.one_hot(condition, self.condition_count)
            x = jnp.concatenate([x, jnp.matmul(one_hot, self.gender_embedding[...], precision="highest")], axis=-1)
        return self.head(x, key)

    def __call__(
        self, images: Mapping[str, Crops], condition: Int[Array, " batch"], key: PRNGKeyArray | None = None
    ) -> Logits:
        return self.classify(self.encode(images, key), condition, derive_key(key, len(self.streams)))
