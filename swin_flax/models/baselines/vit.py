"""The Vision Transformer (Dosovitskiy et al., 2021), and DeiT (Touvron et al., 2021) with its distillation token."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.models.attention import SelfAttention, TransformerBlock, apply_block, draw_branch_scales
from swin_flax.models.backbone import INCEPTION_STATISTICS, Backbone, BackboneOptions, Images
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import WEIGHT_STD, LayerNorm, PatchEmbed
from swin_flax.ops.reference import FeatureMap, Residual, Tokens

PATCH_SIZE = 16
DEPTH = 12
STAGE_DEPTH = 3
HEAD_DIM = 64
EPSILON = 1e-6


class TokenEmbedding(nnx.Module):
    """The class token, the distillation token if there is one, and the patches, each with its position embedding."""

    def __init__(self, grid_size: tuple[int, int], embed_dim: int, distilled: bool, init: Initializer) -> None:
        self.num_prefix_tokens = 1 + distilled
        self.patches = PatchEmbed(PATCH_SIZE, embed_dim, init)
        self.cls_token = init.create_param(1, 1, embed_dim, std=WEIGHT_STD)
        self.dist_token = init.create_param(1, 1, embed_dim, std=WEIGHT_STD) if distilled else None
        self.pos_embed = init.create_param(1, self.num_prefix_tokens + math.prod(grid_size), embed_dim, std=WEIGHT_STD)

    def __call__(self, images: Images) -> Tokens:
        patches = self.patches(images)
        shape = (patches.shape[0], 1, patches.shape[2])
        prefix = [
            jnp.broadcast_to(token[...], shape) for token in (self.cls_token, self.dist_token) if token is not None
        ]
        return (jnp.concatenate([*prefix, patches], axis=1) + self.pos_embed[...]).astype(images.dtype)


class VisionTransformer(Backbone):
    def __init__(
        self,
        options: BackboneOptions,
        init: Initializer,
        *,
        embed_dim: int,
        deit: bool = False,
        distilled: bool = False,
    ) -> None:
        super().__init__(options, min_side=PATCH_SIZE)
        self.grid_size = options.image_size[0] // PATCH_SIZE, options.image_size[1] // PATCH_SIZE
        self.embedding = TokenEmbedding(self.grid_size, embed_dim, distilled, init)
        num_heads = embed_dim // HEAD_DIM
        self.blocks = nnx.List(
            TransformerBlock(embed_dim, SelfAttention(embed_dim, num_heads, init), rate, init, epsilon=EPSILON)
            for rate in np.linspace(0, options.drop_path_rate, DEPTH).tolist()
        )
        self.norm = LayerNorm(embed_dim, init, epsilon=EPSILON)
        self.num_features = embed_dim
        if not deit:
            self.mean = self.std = INCEPTION_STATISTICS

    def get_stage_modules(self) -> list[list[nnx.Module]]:
        blocks: list[nnx.Module] = list(self.blocks)
        groups = [blocks[start : start + STAGE_DEPTH] for start in range(0, DEPTH, STAGE_DEPTH)]
        groups[0] += [self.embedding]
        groups[-1] += [self.norm]
        return groups

    def forward_features(self, images: Images, key: PRNGKeyArray | None = None) -> Tokens:
        """Stops before the last block. After it the patches do not affect the output, so Grad-CAM would be zero."""
        blocks = {(index,): self.blocks[index] for index in range(DEPTH - 1)}
        return self._apply_blocks(blocks, self.embedding(self.validate_input(images)), key)

    def pool_features(self, activations: Tokens, key: PRNGKeyArray | None = None) -> Float[Array, "batch features"]:
        x = self._apply_blocks({(): self.blocks[DEPTH - 1]}, activations, key)
        return self.norm(x[:, : self.embedding.num_prefix_tokens]).mean(axis=1)

    def reshape_to_grid(self, activations: Tokens) -> FeatureMap:
        patches = activations[:, self.embedding.num_prefix_tokens :]
        return patches.reshape(patches.shape[0], *self.grid_size, self.num_features)

    def _apply_blocks(self, blocks: dict, x: Tokens, key: PRNGKeyArray | None) -> Tokens:
        residual, scales = Residual(x), draw_branch_scales(blocks, key, x.shape[0])
        for path, block in blocks.items():
            residual = apply_block(block, residual, scales[path], remat=self.options.remat)
        return self.ops.add_residual(residual)
