import jax
import numpy as np
import pytest
from scipy.special import softmax

from swin_flax.config.settings import BUILT_IN_LOSSES, resolve_config
from swin_flax.core.errors import UserError
from swin_flax.models.losses import LOSSES, compute_focal_loss, compute_ordinal_loss, register_loss
from swin_flax.training.loss import compute_example_losses, resolve_loss_name

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(0, 2, (20, 5)).astype(np.float32), RNG.integers(5, size=20)


def compute_losses(settings):
    return compute_example_losses(LOGITS, LABELS, None, resolve_config(settings).loss, np.ones(5))


def test_built_in_loss_names_match_registry():
    assert {name for name in LOSSES if LOSSES.resolve(name).is_built_in} == set(BUILT_IN_LOSSES)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_matches_definition(gamma):
    correct = softmax(LOGITS, -1)[np.arange(20), LABELS]
    actual = compute_losses({"loss.name": "focal", "loss.focal_gamma": gamma})
    np.testing.assert_allclose(actual, -((1 - correct) ** gamma) * np.log(correct), rtol=1e-4)


def test_ordinal_loss_matches_definition_and_grows_with_distance():
    below = softmax(LOGITS.astype(np.float64), -1).cumsum(-1)[:, :-1]
    expected = -np.log(np.where(LABELS[:, None] <= np.arange(4), below, 1 - below)).mean(-1)
    np.testing.assert_allclose(compute_losses({"loss.name": "ordinal"}), expected, rtol=1e-4)
    assert (np.diff(compute_ordinal_loss(5 * np.eye(5), np.zeros(5, int))) > 0).all()


@pytest.mark.parametrize("loss", [compute_ordinal_loss, lambda *inputs: compute_focal_loss(*inputs, focal_gamma=0.5)])
def test_loss_has_finite_gradient_at_saturated_logits(loss):
    assert np.isfinite(jax.jit(jax.grad(lambda logits: loss(logits, LABELS).sum()))(500 * LOGITS)).all()


def test_resolve_loss_name_follows_class_order():
    assert [resolve_loss_name("auto", 3, is_ordinal) for is_ordinal in (False, True)] == ["cross_entropy", "ordinal"]
    assert resolve_loss_name("focal", 3, True) == "focal"
    with pytest.raises(UserError, match="--ordinal"):
        resolve_loss_name("ordinal", 3, False)


@pytest.mark.parametrize(
    ("loss", "smoothing", "cause"),
    [
        (lambda logits, labels: logits.mean(), 0, r"returned float32 of shape \(\)"),
        (lambda logits, labels: None, 0, "returned NoneType"),
        (lambda logits: logits[:, 0], 0, "TypeError"),
        (lambda logits, labels: logits[:, 0], 0.1, "no label_smoothing parameter"),
    ],
)
def test_broken_loss_names_file_and_interface(loss, smoothing, cause):
    register_loss("broken")(loss)
    with pytest.raises(UserError, match=rf"test_losses.py: the loss 'broken' failed: .*{cause}.* Expected a function"):
        compute_losses({"loss.name": "broken", "loss.label_smoothing": smoothing})
