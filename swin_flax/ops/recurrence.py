"""The GRU recurrence. The input projection of all steps is one product outside the loop."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Gates = Float[Array, "... 3*dim"]
States = Float[Array, "... dim"]


def _compute_gates(inputs: Gates, hidden: Gates) -> tuple[States, States, States]:
    """Returns the reset gate, the update gate and the candidate state, as PyTorch's GRU defines them."""
    dim = inputs.shape[-1] // 3
    reset = jax.nn.sigmoid(inputs[..., :dim] + hidden[..., :dim])
    update = jax.nn.sigmoid(inputs[..., dim : 2 * dim] + hidden[..., dim : 2 * dim])
    return reset, update, jnp.tanh(inputs[..., 2 * dim :] + reset * hidden[..., 2 * dim :])


def apply_gru(
    inputs: Float[Array, "steps batch 3*dim"], kernel: Float[Array, "dim 3*dim"], bias: Float[Array, " 3*dim"]
) -> Float[Array, "steps batch dim"]:
    """Returns the state after each step, from a zero state. `inputs` is already projected. Computes in float32."""

    def advance(state: States, step_inputs: Gates) -> tuple[States, States]:
        _, update, candidate = _compute_gates(step_inputs, jnp.matmul(state, kernel, precision="highest") + bias)
        state = candidate + update * (state - candidate)
        return state, state

    steps = inputs.astype(jnp.float32)
    return jax.lax.scan(advance, jnp.zeros_like(steps[0, :, : len(kernel)]), steps)[1].astype(inputs.dtype)
