"""Infers the image size and window size of a checkpoint from the shapes of its position tables."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from swin_flax.core.errors import UserError
from swin_flax.models import swin
from swin_flax.models.backbone import Backbone
from swin_flax.models.baselines import vit

Size = tuple[int, int]

_FIRST_TABLE_OF_STAGE = re.compile(r"layers\.(\d)\.blocks\.0\.attn\.relative_position_bias_table")


class Geometry(NamedTuple):
    image_size: Size
    window_size: int | None = None  # None is the architecture's own.


def infer_geometry(backbone: Backbone, tensors: Mapping[str, np.ndarray], sizes: Sequence[Size]) -> Geometry:
    """Returns the first of `sizes` that fits the position tables in timm's `tensors`, or else a square size that does.

    Raises:
        UserError: Swin's tables fit none of those sizes.
    """
    if isinstance(backbone, swin.SwinTransformer):
        return _infer_swin_geometry(backbone, tensors, sizes)
    if isinstance(backbone, vit.VisionTransformer) and np.ndim(tensors.get("pos_embed", 0)) == 3:
        patch_count = tensors["pos_embed"].shape[1] - backbone.embedding.num_prefix_tokens
        side = math.isqrt(max(patch_count, 1)) * vit.PATCH_SIZE
        for height, width in (*sizes, (side, side)):
            if (height // vit.PATCH_SIZE) * (width // vit.PATCH_SIZE) == patch_count:
                return Geometry((height, width))
    return Geometry(sizes[0])


def _infer_swin_geometry(
    backbone: swin.SwinTransformer, tensors: Mapping[str, np.ndarray], sizes: Sequence[Size]
) -> Geometry:
    tables = {int(match[1]): x for name, x in tensors.items() if (match := _FIRST_TABLE_OF_STAGE.fullmatch(name))}
    lengths = [len(np.atleast_1d(tables[stage])) for stage in sorted(tables)]
    if len(lengths) != len(backbone.stages):
        return Geometry(sizes[0])  # Conversion lists the missing tensors.
    # A range of image sizes has the same tables. The largest is the last window's side times the last stride.
    stride = swin.PATCH_SIZE * 2 ** (len(lengths) - 1)
    largest_side = stride * ((math.isqrt(lengths[-1]) + 1) // 2)
    squares = [(side, side) for side in range(largest_side, largest_side - stride, -swin.PATCH_SIZE)]
    for size in (*sizes, *squares):
        for window_size in (backbone.window_size, *range(1, min(lengths[0], max(size)) + 1)):
            if lengths == [_count_table_rows(size, window_size, stage) for stage in range(len(lengths))]:
                return Geometry(size, None if window_size == backbone.window_size else window_size)
    raise UserError(
        f"The position bias tables of the checkpoint's stages have {lengths} rows, which fit no square image. Give the "
        "size that it was trained at: `image_size`, or --image-size HEIGHT WIDTH in convert_weights."
    )


def _count_table_rows(image_size: Size, window_size: int, stage: int) -> int:
    grid_size = (math.ceil(side // swin.PATCH_SIZE / 2**stage) for side in image_size)
    return math.prod(2 * min(length, window_size) - 1 for length in grid_size)
