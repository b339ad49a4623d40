"""RetinaFace (Deng et al., 2020) on MobileNet 0.25, for inference. BatchNorm is folded into the convolutions."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image
from swin_flax.models.baselines.convolution import Conv, FeatureMaps
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import set_ops
from swin_flax.ops.selection import select_ops

STAGE_WIDTHS = ((16, 32, 32, 64, 64), (128,) * 6, (256, 256))
# By stride. Another checkpoint has the same file name and tensors, but larger anchors and leaky ReLUs.
ANCHOR_SIDES = {8: (10, 20), 16: (32, 64), 32: (128, 256)}
MIN_SCORE = 0.6
_PYRAMID_WIDTH = 64
_MEAN_BGR = (104, 117, 123)
_CENTER_VARIANCE, _SIZE_VARIANCE = 0.1, 0.2
_NMS_IOU_THRESHOLD = 0.4
_SIZE_STEP, _BATCH_SIZE = 64, 8  # Inputs are padded to few shapes, because each is compiled.


class Separable(nnx.Module):
    def __init__(self, in_features: int, out_features: int, stride: int, init: Initializer) -> None:
        self.depthwise = Conv(in_features, in_features, 3, init, stride=stride, bias=True, groups=in_features)
        self.pointwise = Conv(in_features, out_features, 1, init, bias=True)

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        return nnx.relu(self.pointwise(nnx.relu(self.depthwise(x))))


class Level(nnx.Module):
    """One pyramid level: a context module with 3x3, 5x5 and 7x7 receptive fields, then the three heads.

    The attribute names are the tensor keys of the converted weights.
    """

    def __init__(self, in_features: int, init: Initializer, *, has_merge: bool) -> None:
        width, anchor_count = _PYRAMID_WIDTH, 2
        self.lateral = Conv(in_features, width, 1, init, bias=True)
        self.merge = Conv(width, width, 3, init, bias=True) if has_merge else None
        self.near = Conv(width, width // 2, 3, init, bias=True)
        self.shared = Conv(width, width // 4, 3, init, bias=True)
        self.middle, self.widen, self.far = (Conv(width // 4, width // 4, 3, init, bias=True) for _ in range(3))
        self.classes, self.box, self.landmarks = (Conv(width, anchor_count * n, 1, init, bias=True) for n in (2, 4, 10))

    def merge_features(self, x: FeatureMaps, coarser: FeatureMaps | None) -> FeatureMaps:
        x = nnx.relu(self.lateral(x))
        if self.merge is None or coarser is None:
            return x
        return nnx.relu(self.merge(x + coarser.repeat(2, axis=1).repeat(2, axis=2)))

    def __call__(self, x: FeatureMaps) -> Float[Array, "batch anchors 16"]:
        shared = nnx.relu(self.shared(x))
        branches = [self.near(x), self.middle(shared), self.far(nnx.relu(self.widen(shared)))]
        context = nnx.relu(jnp.concatenate(branches, axis=-1))
        heads = ((self.classes, 2), (self.box, 4), (self.landmarks, 10))
        return jnp.concatenate([head(context).reshape(len(x), -1, size) for head, size in heads], axis=-1)


class RetinaFace(nnx.Module):
    def __init__(self, init: Initializer) -> None:
        self.stem = Conv(3, 8, 3, init, stride=2, bias=True)
        widths = [8, *itertools.chain(*STAGE_WIDTHS)]
        self.blocks = nnx.List(
            [
                Separable(inputs, outputs, 2 if index and outputs > inputs else 1, init)
                for index, (inputs, outputs) in enumerate(itertools.pairwise(widths))
            ]
        )
        self.levels = nnx.List(
            [Level(stage[-1], init, has_merge=stage is not STAGE_WIDTHS[-1]) for stage in STAGE_WIDTHS]
        )

    def __call__(self, images: UInt8[Array, "batch height width 3"]) -> Float[Array, "batch anchors 15"]:
        """For RGB images with sides divisible by 32: each anchor's score, box corners and landmarks, in pixels."""
        x = nnx.relu(self.stem(images[..., ::-1].astype(jnp.float32) - jnp.array(_MEAN_BGR, jnp.float32)))
        blocks, stages = iter(self.blocks), []
        for stage in STAGE_WIDTHS:
            for block in itertools.islice(blocks, len(stage)):
                x = block(x)
            stages.append(x)
        features, outputs = None, []
        for level, x in reversed(list(zip(self.levels, stages, strict=True))):
            features = level.merge_features(x, features)
            outputs.append(level(features))
        return _decode_predictions(jnp.concatenate(outputs[::-1], axis=1), generate_anchors(*images.shape[1:3]))


def generate_anchors(height: int, width: int) -> Float[np.ndarray, "anchors 3"]:
    """Returns each anchor's x, y and side."""
    levels = []
    for stride, sides in ANCHOR_SIDES.items():
        y, x, side = np.meshgrid(*(np.arange(stride / 2, end, stride) for end in (height, width)), sides, indexing="ij")
        levels.append(np.stack([x, y, side], axis=-1).reshape(-1, 3))
    return np.concatenate(levels, dtype=np.float32)


def _decode_predictions(raw: Float[Array, "batch anchors 16"], anchors: Float[np.ndarray, "anchors 3"]) -> Array:
    anchor_center, side = anchors[:, :2], anchors[:, 2:]
    score = nnx.sigmoid(raw[..., 1:2] - raw[..., :1])
    center = anchor_center + _CENTER_VARIANCE * side * raw[..., 2:4]
    half_size = side * jnp.exp(_SIZE_VARIANCE * raw[..., 4:6]) / 2
    landmarks = np.tile(anchor_center, 5) + _CENTER_VARIANCE * side * raw[..., 6:]
    return jnp.concatenate([score, center - half_size, center + half_size, landmarks], axis=-1)


class RetinaFaceDetector:
    name = "retinaface"
    region_side = 128
    upright_score = 0.995

    def __init__(self, model: RetinaFace) -> None:
        set_ops(model, select_ops("auto", jnp.float32, is_transformer=False))
        graph, state = nnx.split(model)
        # Weights as constants: passing a hundred arrays would cost as much as a small region's arithmetic.
        self._jitted = jax.jit(lambda images: nnx.merge(graph, state)(images))
        self._compile_lock = threading.Lock()
        self._compiled: dict[tuple[int, ...], jax.stages.Compiled] = {}

    def detect(self, images: Sequence[Image]) -> list[list[Face]]:
        by_shape = defaultdict(list)
        for index, image in enumerate(images):
            by_shape[tuple(-(-side // _SIZE_STEP) * _SIZE_STEP for side in image.shape[:2])].append(index)
        faces: dict[int, list[Face]] = {}
        for shape, indices in by_shape.items():
            size = _BATCH_SIZE if len(indices) > _BATCH_SIZE // 2 else 1
            for start in range(0, len(indices), size):
                batch = np.full((size, *shape, 3), _MEAN_BGR[::-1], np.uint8)
                batch_indices = indices[start : start + size]
                for slot, image in zip(batch, (images[index] for index in batch_indices), strict=False):
                    slot[: image.shape[0], : image.shape[1]] = image
                faces.update(zip(batch_indices, map(_apply_nms, self._run_network(batch)), strict=False))
        return [faces[index] for index in range(len(images))]

    def _run_network(self, batch: np.ndarray) -> np.ndarray:
        with self._compile_lock, jax.default_matmul_precision("highest"):
            if batch.shape not in self._compiled:
                self._compiled[batch.shape] = self._jitted.lower(batch).compile()
        return np.asarray(self._compiled[batch.shape](batch))


def _apply_nms(rows: Float[np.ndarray, "anchors 15"]) -> list[Face]:
    rows = rows[rows[:, 0] >= MIN_SCORE].astype(float)
    boxes = np.concatenate([rows[:, 1:3], rows[:, 3:5] - rows[:, 1:3]], axis=1)
    kept_indices = cv2.dnn.NMSBoxes(boxes.tolist(), rows[:, 0].tolist(), 0, _NMS_IOU_THRESHOLD)
    return [Face(rows[index, 1:5], rows[index, 5:].reshape(5, 2), float(rows[index, 0])) for index in kept_indices]
