import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_flax.ops.packing import compute_slots
from swin_flax.ops.reference import REFERENCE_OPS
from swin_flax.ops.windows import PADDING_INDEX, compute_window_layout

sides = st.integers(1, 23)
layouts = st.builds(compute_window_layout, st.tuples(sides, sides), st.integers(1, 8), shifted=st.booleans())


@settings(derandomize=True, deadline=None)
@given(layouts)
def test_compute_slots_assigns_one_slot_to_each_token(layout):
    token_indices, slot_indices = compute_slots(layout)
    tokens = np.arange(np.prod(layout.grid_size))
    np.testing.assert_array_equal(np.sort(token_indices[token_indices != PADDING_INDEX]), tokens)
    np.testing.assert_array_equal(token_indices.ravel()[slot_indices], tokens)


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 8), st.integers(1, 3), st.integers(1, 3))
def test_attention_mask_separates_wrapped_tokens(window_size, window_rows, window_columns):
    layout = compute_window_layout((window_rows * window_size, window_columns * window_size), window_size, shifted=True)
    rows, columns = np.divmod(layout.token_indices, layout.grid_size[1])
    wrapped = 2 * (rows < layout.shift_size[0]) + (columns < layout.shift_size[1])
    np.testing.assert_array_equal(layout.attention_mask < 0, wrapped[:, :, None] != wrapped[:, None])


@settings(derandomize=True, deadline=None, max_examples=8)
@given(layouts)
def test_partition_windows_follows_token_indices_and_is_invertible(layout):
    x = np.arange(1, np.prod(layout.grid_size) + 1, dtype=np.float32)[None, :, None]

    @jax.jit
    def partition_and_merge(x):
        windows = REFERENCE_OPS.partition_windows(x, layout)
        return windows, REFERENCE_OPS.merge_windows(windows, layout)

    windows, merged = partition_and_merge(x)
    np.testing.assert_array_equal(windows[0, ..., 0], layout.token_indices + 1)
    np.testing.assert_array_equal(merged, x)
