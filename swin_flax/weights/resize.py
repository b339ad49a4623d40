"""Resizes position tables to another image size or window size, by timm's methods."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from swin_flax.models.baselines.vit import PATCH_SIZE
from swin_flax.models.registry import BACKBONES, build_backbone
from swin_flax.weights.tensors import get_state_dict

# timm searches this range for the ratio between one gap of the table and the next.
_MIN_RATIO, _MAX_RATIO = 1.01, 1.5


def resize_position_tables(
    name: str,
    state_dict: Mapping[str, np.ndarray],
    old_size: Sequence[int],
    new_size: Sequence[int],
    window_size: int | None = None,
) -> dict[str, np.ndarray]:
    """Returns the tensors of the backbone `name` for `new_size` and `window_size`. A plugin's are unchanged."""
    resized = dict(state_dict)
    if not BACKBONES.resolve(name).is_built_in:
        return resized
    for path, expected in get_state_dict(build_backbone(name, new_size, rngs=None, window_size=window_size)).items():
        if path.endswith("/position_bias"):
            resized[path] = _resize_position_bias(state_dict[path], expected.shape[:2])
        elif path.endswith("/pos_embed"):
            resized[path] = _resize_position_embedding(state_dict[path], old_size, new_size)
    return resized


def _resize_position_bias(
    table: Float[np.ndarray, "rows columns heads"], new_shape: tuple[int, int]
) -> Float[np.ndarray, "new_rows new_columns heads"]:
    """Interpolates linearly, with the old offsets spaced geometrically so that near ones keep their values."""
    if table.shape[:2] == new_shape:
        return table
    rows, columns = map(_compute_interpolation_matrix, table.shape[:2], new_shape)
    return np.einsum("ia,jb,abh->ijh", rows, columns, table).astype(np.float32)


def _resize_position_embedding(
    embedding: Float[np.ndarray, "1 tokens embed_dim"], old_size: Sequence[int], new_size: Sequence[int]
) -> Float[np.ndarray, "1 new_tokens embed_dim"]:
    """Antialiased bicubic interpolation of the patches' positions, which is the same in PyTorch and Pillow."""
    rows, columns = (side // PATCH_SIZE for side in old_size)
    prefix, grid = np.split(embedding[0], [-rows * columns])
    new_grid_size = new_size[1] // PATCH_SIZE, new_size[0] // PATCH_SIZE
    planes = [
        Image.fromarray(plane).resize(new_grid_size, Image.Resampling.BICUBIC)
        for plane in grid.T.reshape(-1, rows, columns)
    ]
    return np.concatenate([prefix, np.dstack([np.asarray(x) for x in planes]).reshape(-1, grid.shape[1])])[None]


def _compute_interpolation_matrix(old_length: int, new_length: int) -> Float[np.ndarray, "new_length old_length"]:
    def compute_distances(ratio: float) -> np.ndarray:
        return np.cumsum(ratio ** np.arange(old_length // 2))

    low, high = _MIN_RATIO, _MAX_RATIO
    while high - low > 1e-6:
        ratio = (low + high) / 2
        low, high = (low, ratio) if compute_distances(ratio).max(initial=0) > new_length // 2 else (ratio, high)
    old_offsets = np.concatenate([-compute_distances(ratio)[::-1], [0], compute_distances(ratio)])
    new_offsets = np.arange(new_length) - new_length // 2
    return np.stack([np.interp(new_offsets, old_offsets, column) for column in np.eye(old_length)], axis=1)
