"""Plain NNX modules as backbones and fusions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from swin_flax.core.errors import UserError
from swin_flax.models.architecture import BUILT_IN_FUSIONS, Architecture
from swin_flax.models.fusion import FUSIONS, register_fusion
from swin_flax.models.registry import build_backbone, register_backbone
from swin_flax.training.state import Network
from swin_flax.weights.tensors import get_state_dict

IMAGES = np.random.default_rng(0).normal(size=(3, 4, 4, 3)).astype(np.float32)


@register_backbone("stateful")
class StatefulNet(nnx.Module):
    """Holds random state in every way that NNX offers, and plain arrays."""

    num_features, mean, std = 3, 0.5, (0.1, 0.2, 0.3)

    def __init__(self, image_size, *, rngs):
        self.rngs = rngs
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropouts = nnx.List([nnx.Dropout(0.2, rngs=rngs), nnx.Dropout(0.2)])
        self.stacked = nnx.split_rngs(splits=2)(nnx.vmap(lambda rngs: nnx.Dropout(0.2, rngs=rngs)))(rngs)
        self.mask, self.gain = np.array([True, True, False]), jnp.full(image_size[1], 2.0)

    def __call__(self, images, *, train=False):
        x = self.dropouts[1](self.dropouts[0](self.norm(images)))
        x = nnx.vmap(lambda dropout: dropout(x))(self.stacked).mean(axis=0)
        x = jnp.where(self.mask, x, 0) * jnp.expand_dims(self.gain, 1)
        return x + jax.random.normal(self.rngs.noise(), x.shape) if train else x


class ConfigurableNet(nnx.Module):
    def __init__(self, image_size, *, rngs, function, num_features=3):
        self.function = function
        if num_features:
            self.num_features = num_features

    def __call__(self, images):
        return self.function(images)


def test_plugin_backbone_draws_from_key_and_updates_statistics():
    backbone = build_backbone("stateful", (4, 4), rngs=nnx.Rngs(0), remat=True)
    apply = nnx.jit(lambda backbone, key: backbone(IMAGES, key))
    first, repeated, other = (apply(backbone, jax.random.key(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)
    tensors = {name.removeprefix("adapter/module/"): np.array(v) for name, v in get_state_dict(backbone).items()}
    assert set(tensors) == {"mask", "gain", "norm/mean", "norm/var", "norm/scale", "norm/bias"}
    np.testing.assert_allclose(tensors["norm/mean"], (1 - 0.99**3) * IMAGES.mean(axis=(0, 1, 2)), rtol=1e-4)
    with pytest.raises(ValueError, match="needs a key"):
        backbone(IMAGES)
    backbone.eval()
    expected = (IMAGES.mean(axis=(1, 2)) - tensors["norm/mean"]) / np.sqrt(tensors["norm/var"] + 1e-5) * [2, 2, 0]
    np.testing.assert_allclose(apply(backbone, None), expected, atol=1e-5)
    assert (backbone.mean, backbone.std) == ((0.5, 0.5, 0.5), (0.1, 0.2, 0.3))


@pytest.mark.parametrize(("freeze", "statistic_count"), [(0, 2), ("all", 0)])
def test_network_freezes_plugin_buffers_and_does_not_stack_plugins(freeze, statistic_count):
    architecture = Architecture("stateful", {"eyes": (4, 4), "mouth": (4, 4)}, fusion="attention")
    network = Network(architecture, "bfloat16", freeze, stacked=True)
    statistics = network.select_statistics(network.shapes)
    assert sum(name.startswith("encoders/eyes/") for name in statistics) == statistic_count


@pytest.mark.parametrize(
    ("constructor", "cause"),
    [
        (lambda: None, "TypeError"),
        (lambda image_size, rngs: 3, "returned a int"),
        (functools.partial(ConfigurableNet, function=abs, num_features=None), "no attribute 'num_features'"),
        (functools.partial(ConfigurableNet, function=abs, num_features=8), r"4, 4, 3\), and num_features=8"),
        (functools.partial(ConfigurableNet, function=lambda x: x[:, 0]), r"shape \('batch', 4, 3\)"),
        (functools.partial(ConfigurableNet, function=lambda x: x[:1]), r"to \(1, 4, 4, 3\)"),
        (functools.partial(ConfigurableNet, function=lambda x: (x, x)), "returned a tuple"),
        (functools.partial(ConfigurableNet, function=lambda x: x.reshape(7)), "cannot reshape"),
    ],
)
def test_broken_backbone_names_file_and_interface(constructor, cause):
    register_backbone("broken")(lambda *arguments, **options: constructor(*arguments, **options))
    with pytest.raises(UserError, match=rf"test_adapters.py.*'broken' failed: .*{cause}.* Expected an nnx.Module"):
        build_backbone("broken", (4, 4), rngs=None)


def test_fusion_function_sets_head_size_and_is_validated():
    assert {name for name in FUSIONS if FUSIONS.resolve(name).is_built_in} == set(BUILT_IN_FUSIONS)
    architecture = Architecture("swin_test", {"eyes": (8, 8), "mouth": (8, 8)}, fusion="function")
    register_fusion("function")(lambda features: features.max(axis=1)[:, :5])
    assert Network(architecture, "float32").shapes["head/output/kernel"].shape == (5, 2)
    for fusion in (lambda features: features, lambda features: features.sum(axis=0)):
        register_fusion("function")(fusion)
        with pytest.raises(UserError, match=r"test_adapters.py: the fusion 'function' failed"):
            Network(architecture, "float32")
