import jax
import numpy as np
import pytest
from flax import nnx

from swin_flax.core.errors import UserError
from swin_flax.models.architecture import Architecture, SequenceSpec
from swin_flax.models.temporal import TemporalEncoder, register_temporal_model

WINDOW = 11


def build_encoder(name):
    sequence = SequenceSpec(("a", "b"), WINDOW, dim=8, depth=2)
    return TemporalEncoder(Architecture(name, {}, sequence=sequence), nnx.Rngs(0), np.float32)


@register_temporal_model("test_cumulative_sum")
class CumulativeSum(nnx.Module):
    def __init__(self, dim, *, rngs):
        self.linear = nnx.Linear(dim, dim, rngs=rngs)

    def __call__(self, rows):
        return self.linear(rows).cumsum(axis=1)


@pytest.mark.parametrize("name", ["gru", "tcn", "transformer", "test_cumulative_sum"])
def test_temporal_encoder_output_depends_on_no_later_row(name):
    rows = np.random.default_rng(0).normal(size=(1, WINDOW, 2)).astype(np.float32).repeat(WINDOW + 1, axis=0)
    rows[:, 3, 0] = np.nan
    rows[np.arange(WINDOW), np.arange(WINDOW), 1] += 50  # Example t differs from the last example in row t.
    outputs = np.asarray(jax.jit(TemporalEncoder.forward_features)(build_encoder(name), rows))
    has_changed = np.abs(outputs[:-1] - outputs[-1]).max(axis=-1) > 1e-6
    assert np.isfinite(outputs).all()
    np.testing.assert_array_equal(has_changed, np.triu(np.ones((WINDOW, WINDOW), bool)))


def test_mean_control_ignores_order():
    rows = np.random.default_rng(0).normal(size=(WINDOW, 2)).astype(np.float32)
    first, second = jax.jit(TemporalEncoder.__call__)(build_encoder("mean"), np.stack([rows, rows[::-1]]))
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_temporal_encoder_rejects_plugin_with_other_shape():
    @register_temporal_model("test_pooled")
    class Pooled(CumulativeSum):
        def __call__(self, rows):
            return rows.mean(axis=1)

    with pytest.raises(UserError, match=r"(?s)test_temporal.py.*to \('batch', 8\)"):
        build_encoder("test_pooled")
