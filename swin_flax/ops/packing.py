"""Window attention by gathers, without arithmetic on padding.

An 8x8 grid pads to four windows of 49 positions. Here several such windows share one group of slots, and a mask
separates them. All padding has the same key and value, so the last slot of a group represents it, with the log of its
summed attention weights as the bias. The result equals attention over the padded windows.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from swin_flax.ops.reference import AttentionBias, Ops, PositionTable, Tokens, Windows
from swin_flax.ops.windows import PADDING_INDEX, WindowLayout

EXCLUDED_SCORE = -1e9
_COPY_COST = 64  # Gathering one token into a group and back takes about as long as this many scores.
_MIN_SAVING = 0.15


@dataclasses.dataclass(frozen=True)
class PackedWindowOps(Ops):
    """The reference, with shift, padding and partition as one gather. It suits CPUs, ONNX Runtime included."""

    def partition_windows(self, x: Tokens, layout: WindowLayout) -> Windows:
        token_indices, slot_indices = compute_slots(layout)
        slots = _permute_tokens(x, token_indices.ravel(), slot_indices)
        return slots.reshape(x.shape[0], *token_indices.shape, x.shape[-1])

    def merge_windows(self, x: Windows, layout: WindowLayout) -> Tokens:
        token_indices, slot_indices = compute_slots(layout)
        slots = x.reshape(x.shape[0], token_indices.size, x.shape[-1])
        return _permute_tokens(slots, slot_indices, token_indices.ravel())

    def compute_window_bias(self, table: PositionTable, layout: WindowLayout) -> AttentionBias:
        row, column = np.indices(layout.window_size, dtype=np.int32).reshape(2, -1)
        row_offset = row[:, None] - row + layout.window_size[0] - 1
        column_offset = column[:, None] - column + layout.window_size[1] - 1
        table_by_head = table.reshape(-1, table.shape[-1]).T
        bias = jnp.take(table_by_head, row_offset * layout.table_size[1] + column_offset, axis=1, mode="clip")[None]
        bias = bias + layout.attention_mask[:, None] if any(layout.shift_size) else bias
        packing = pack_windows(layout)
        return bias if packing is None else _pack_bias(bias, layout.token_indices != PADDING_INDEX, packing)


@functools.cache
def pack_windows(layout: WindowLayout) -> Int[np.ndarray, "groups slots"] | None:
    """Returns the cheapest packing, or None if it saves less than `_MIN_SAVING`.

    Each slot holds an index into the flattened `layout.token_indices`, or `PADDING_INDEX`.
    """
    is_token = layout.token_indices != PADDING_INDEX
    if is_token.mean() > 1 - _MIN_SAVING:
        return None
    windows = sorted(np.split(np.flatnonzero(is_token), is_token.sum(axis=1).cumsum()[:-1]), key=len, reverse=True)
    capacities = range(len(windows[0]), 2 * len(windows[0]))
    packing = min((_pack_first_fit(windows, capacity) for capacity in capacities), key=_estimate_cost)
    return packing if _estimate_cost(packing) < (1 - _MIN_SAVING) * _estimate_cost(is_token) else None


@functools.cache
def compute_slots(layout: WindowLayout) -> tuple[Int[np.ndarray, "groups slots"], Int[np.ndarray, " tokens"]]:
    """Returns the token index of each slot, and the slot index of each token."""
    token_indices, packing = layout.token_indices, pack_windows(layout)
    if packing is not None:
        token_indices = np.append(token_indices, np.int32(PADDING_INDEX))[packing]
    return token_indices, np.argsort(token_indices, axis=None)[-math.prod(layout.grid_size) :].astype(np.int32)


def _pack_first_fit(windows: list[np.ndarray], capacity: int) -> Int[np.ndarray, "groups slots"]:
    slots, used = np.full((len(windows), capacity + 1), PADDING_INDEX, np.int32), np.zeros(len(windows), int)
    for positions in windows:
        group = np.argmax(used + len(positions) <= capacity)
        slots[group, used[group] : used[group] + len(positions)] = positions
        used[group] += len(positions)
    return slots[used > 0]


def _estimate_cost(groups: np.ndarray) -> int:
    return groups.size * (groups.shape[1] + _COPY_COST)


def _pack_bias(
    bias: Float[Array, "#windows heads positions positions"],
    is_token: Bool[np.ndarray, "windows positions"],
    packing: Int[np.ndarray, "groups slots"],
) -> Float[Array, "groups heads slots slots"]:
    window_count, size = is_token.shape
    scores = jnp.broadcast_to(bias, (window_count, *bias.shape[1:])).swapaxes(0, 1)
    padding_score = jax.nn.logsumexp(scores + np.float32(EXCLUDED_SCORE) * is_token[:, None], axis=-1, keepdims=True)
    candidates = jnp.concatenate([scores, padding_score, jnp.full_like(padding_score, EXCLUDED_SCORE)], axis=-1)
    query, key = np.maximum(packing, 0)[:, :, None], packing[:, None]
    columns = np.where(query // size == key // size, key % size, size + 1)
    columns[:, :, -1] = size
    packed = jnp.take(candidates.reshape(len(candidates), -1), query * (size + 2) + columns, axis=1, mode="clip")
    return packed.swapaxes(0, 1)


def _permute_tokens(x: Array, indices: np.ndarray, inverse_indices: np.ndarray) -> Array:
    """No token is used twice, so the gradient is the inverse gather, which is faster than a scatter."""
    if np.array_equal(indices, np.arange(x.shape[1])):
        return x
    permute = jax.custom_vjp(lambda tokens: _gather_tokens(tokens, indices))
    permute.defvjp(
        lambda tokens: (_gather_tokens(tokens, indices), None), lambda _, grad: (_gather_tokens(grad, inverse_indices),)
    )
    return permute(x)


def _gather_tokens(x: Array, indices: np.ndarray) -> Array:
    # With an index for each example, XLA keeps the batch axis first and fuses the gather with adjacent operations.
    batched_indices = jnp.broadcast_to(np.maximum(indices, 0), (x.shape[0], len(indices)))
    gathered = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))(x, batched_indices)
    return gathered * (indices != PADDING_INDEX).astype(x.dtype)[:, None] if PADDING_INDEX in indices else gathered
