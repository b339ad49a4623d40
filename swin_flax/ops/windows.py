"""Shifted-window geometry, computed in NumPy. As in timm, the grid is rolled first and padded afterwards."""

import dataclasses
import functools
import math

import numpy as np
from jaxtyping import Float, Int

PADDING_INDEX = -1
MASKED_SCORE = -100.0


@dataclasses.dataclass(frozen=True)
class WindowLayout:
    """The partition of a token grid into windows. Each field is (rows, columns), in tokens."""

    grid_size: tuple[int, int]
    window_size: tuple[int, int]
    shift_size: tuple[int, int]

    @property
    def table_size(self) -> tuple[int, int]:
        """The number of relative positions between two tokens of a window, along each axis."""
        return 2 * self.window_size[0] - 1, 2 * self.window_size[1] - 1

    @property
    def padding(self) -> tuple[int, int]:
        """The rows and columns that extend the grid to a multiple of the window."""
        return -self.grid_size[0] % self.window_size[0], -self.grid_size[1] % self.window_size[1]

    @functools.cached_property
    def token_indices(self) -> Int[np.ndarray, "windows positions"]:
        """The raster index of the token at each position of each window, or `PADDING_INDEX`."""
        tokens = np.arange(math.prod(self.grid_size), dtype=np.int32).reshape(self.grid_size)
        rolled = np.roll(tokens, np.negative(self.shift_size), axis=(0, 1))
        return self._partition_grid(np.pad(rolled, [(0, n) for n in self.padding], constant_values=PADDING_INDEX))

    @functools.cached_property
    def region_ids(self) -> Int[np.ndarray, "windows positions"]:
        """Separates the last `shift_size` rows and columns of the padded grid from the rest of their windows."""
        rows, columns = (
            np.arange(length + padding)[::-1] < shift
            for length, padding, shift in zip(self.grid_size, self.padding, self.shift_size, strict=True)
        )
        return self._partition_grid(2 * rows[:, None] + columns).astype(np.int32)

    @functools.cached_property
    def attention_mask(self) -> Float[np.ndarray, "windows positions positions"]:
        is_same_region = self.region_ids[:, :, None] == self.region_ids[:, None]
        return np.where(is_same_region, 0, MASKED_SCORE).astype(np.float32)

    def _partition_grid(self, padded: np.ndarray) -> np.ndarray:
        height, width = self.window_size
        return padded.reshape(-1, height, padded.shape[1] // width, width).swapaxes(1, 2).reshape(-1, height * width)


@functools.cache
def compute_window_layout(grid_size: tuple[int, int], window_size: int, *, shifted: bool) -> WindowLayout:
    """Along an axis no longer than `window_size`, the window shrinks to the axis and does not shift."""
    rows, columns = grid_size
    shift = window_size // 2 if shifted else 0
    return WindowLayout(
        grid_size,
        (min(rows, window_size), min(columns, window_size)),
        (shift * (rows > window_size), shift * (columns > window_size)),
    )
