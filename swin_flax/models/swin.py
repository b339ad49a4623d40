"""The Swin Transformer (Liu et al., 2021), for any image size. It equals timm's model for that size."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

from swin_flax.models.attention import TransformerBlock, WindowAttention, apply_block, draw_branch_scales
from swin_flax.models.backbone import Backbone, BackboneOptions, Images
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import LayerNorm, Linear, PatchEmbed
from swin_flax.ops.reference import FeatureMap, Residual, Tokens
from swin_flax.ops.windows import compute_window_layout

PATCH_SIZE = 4


class PatchMerging(nnx.Module):
    """Halves the grid and doubles the channels. An odd grid is padded with zeros first."""

    def __init__(self, dim: int, grid_size: tuple[int, int], init: Initializer) -> None:
        self.norm = LayerNorm(4 * dim, init)
        self.reduction = Linear(4 * dim, 2 * dim, init, bias=False)
        self.input_grid_size = grid_size
        self.output_grid_size = (grid_size[0] + 1) // 2, (grid_size[1] + 1) // 2

    def __call__(self, x: Tokens) -> Tokens:
        batch_size, _, dim = x.shape
        rows, columns = self.output_grid_size
        x = x.reshape(batch_size, *self.input_grid_size, dim)
        x = jnp.pad(x, [(0, 0), *((0, length % 2) for length in self.input_grid_size), (0, 0)])
        # Checkpoints order the four neighbors column by column.
        neighbors = x.reshape(batch_size, rows, 2, columns, 2, dim).transpose(0, 1, 3, 4, 2, 5)
        return self.reduction(self.norm(neighbors.reshape(batch_size, rows * columns, 4 * dim)))


class SwinStage(nnx.Module):
    def __init__(
        self, downsample: PatchMerging | None, blocks: list[TransformerBlock], grid_size: tuple[int, int]
    ) -> None:
        self.downsample, self.grid_size = downsample, grid_size
        self.blocks = nnx.List(blocks)


class SwinTransformer(Backbone):
    def __init__(
        self,
        options: BackboneOptions,
        init: Initializer,
        *,
        embed_dim: int,
        depths: tuple[int, ...],
        num_heads: tuple[int, ...],
        window_size: int = 7,
    ) -> None:
        super().__init__(options, min_side=PATCH_SIZE)
        self.embed_dim, self.window_size = embed_dim, options.window_size or window_size
        self.patch_embed = PatchEmbed(PATCH_SIZE, embed_dim, init)
        self.patch_norm = LayerNorm(embed_dim, init)
        dim, grid_size = embed_dim, (options.image_size[0] // PATCH_SIZE, options.image_size[1] // PATCH_SIZE)
        drop_rates = iter(np.linspace(0, options.drop_path_rate, sum(depths)).tolist())
        stages: list[SwinStage] = []
        for depth, head_count in zip(depths, num_heads, strict=True):
            merging = PatchMerging(dim, grid_size, init) if stages else None
            if merging is not None:
                dim, grid_size = 2 * dim, merging.output_grid_size
            layouts = [compute_window_layout(grid_size, self.window_size, shifted=i % 2 == 1) for i in range(depth)]
            attentions = [WindowAttention(dim, head_count, layout, init) for layout in layouts]
            blocks = [TransformerBlock(dim, attention, next(drop_rates), init) for attention in attentions]
            stages.append(SwinStage(merging, blocks, grid_size))
        self.stages = nnx.List(stages)
        self.norm = LayerNorm(dim, init)
        self.num_features, self.output_grid_size = dim, grid_size

    def get_stage_modules(self) -> list[list[nnx.Module]]:
        groups: list[list[nnx.Module]] = [[stage] for stage in self.stages]
        groups[0] += [self.patch_embed, self.patch_norm]
        groups[-1] += [self.norm]
        return groups

    def forward_features(self, images: Images, key: PRNGKeyArray | None = None) -> FeatureMap:
        tokens = self.norm.add_and_normalize(self._apply_stages(images, key)[1])[1]
        return tokens.reshape(images.shape[0], *self.output_grid_size, self.num_features)

    def forward_intermediates(self, images: Images, key: PRNGKeyArray | None = None) -> list[FeatureMap]:
        """The output of each stage. The final LayerNorm is not applied."""
        outputs, residual = self._apply_stages(images, key)
        return [
            tokens.reshape(tokens.shape[0], *stage.grid_size, tokens.shape[2])
            for stage, tokens in zip(self.stages, [*outputs, self.ops.add_residual(residual)], strict=True)
        ]

    def _apply_stages(self, images: Images, key: PRNGKeyArray | None) -> tuple[list[Tokens], Residual]:
        """Returns the outputs of all stages but the last, and the last one's before its sum."""
        residual, outputs = Residual(self.patch_norm(self.patch_embed(self.validate_input(images)))), []
        blocks = {(i, j): block for i, stage in enumerate(self.stages) for j, block in enumerate(stage.blocks)}
        scales = draw_branch_scales(blocks, key, images.shape[0])
        for stage_index, stage in enumerate(self.stages):
            if stage.downsample is not None:
                outputs.append(self.ops.add_residual(residual))
                residual = Residual(stage.downsample(outputs[-1]))
            for index, block in enumerate(stage.blocks):
                residual = apply_block(block, residual, scales[stage_index, index], remat=self.options.remat)
        return outputs, residual
