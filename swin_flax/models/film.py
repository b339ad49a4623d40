"""Feature-wise linear modulation by a categorical attribute (paper 1, equations 3 and 4)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import Linear

EMBEDDING_DIM = 32
HIDDEN_DIM = 64


class FiLM(nnx.Module):
    """One scale and one shift for each stream. It is initialized to the identity."""

    def __init__(self, condition_count: int, stream_count: int, num_features: int, init: Initializer) -> None:
        self.embedding = init.create_param(condition_count, EMBEDDING_DIM, std=1.0)
        self.hidden = Linear(EMBEDDING_DIM, HIDDEN_DIM, init, std=EMBEDDING_DIM**-0.5)
        self.output = Linear(HIDDEN_DIM, 2 * stream_count * num_features, init, std=0.0)

    def __call__(
        self, features: Float[Array, "batch streams features"], one_hot: Float[Array, "batch conditions"]
    ) -> Float[Array, "batch streams features"]:
        hidden = jax.nn.relu(self.hidden(jnp.matmul(one_hot, self.embedding[...], precision="highest")))
        modulation = self.output(hidden).reshape(-1, 2, *features.shape[1:])
        # The paper's zero-initialized gamma * x + beta would erase the features, hence 1 + gamma.
        return (1 + modulation[:, 0]) * features + modulation[:, 1]
