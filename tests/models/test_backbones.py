import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from swin_flax.core.errors import UserError
from swin_flax.models.attention import draw_branch_scales
from swin_flax.models.backbone import BackboneOptions
from swin_flax.models.baselines.convnet import ConvNet, ResidualBlock, Sequential
from swin_flax.models.baselines.convolution import BatchNorm, Conv, MaxPool
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import set_ops
from swin_flax.models.registry import BUILT_IN_BACKBONES, build_backbone
from swin_flax.ops.cpu import CpuOps
from swin_flax.weights.tensors import get_state_dict

MIN_SIDES = {"swin_tiny": 4, "deit_tiny_distilled": 16, "densenet169": 29, "vgg19": 32, "inception_v3": 75}


def make_images(batch, size):
    return np.random.default_rng(0).standard_normal((batch, *size, 3), np.float32)


def build_small_swin(**options):
    model = build_backbone("swin_nano", (20, 36), rngs=nnx.Rngs(0), **options)
    set_ops(model, CpuOps())
    return model


def build_small_convnet(remat=False):
    init = Initializer()
    block = ResidualBlock(Sequential(Conv(4, 4, 3, init, groups=4), BatchNorm(4, init), nnx.relu))
    stages = [{"stem": Conv(3, 4, 3, init, stride=2), "pool": MaxPool(3, 2, 1)}, {"block": block}]
    model = ConvNet(BackboneOptions("small", (20, 36), jnp.float32, 0.0, remat), stages, num_features=4)
    init.initialize_variables(nnx.Rngs(0))
    return model


@jax.jit(static_argnums=0)
def run_training_pass(graph, params, statistics, images):
    """The gradients, the features and the new statistics."""

    def compute_loss(params):
        model = nnx.merge(graph, params, statistics, copy=True)
        features = model(images, jax.random.key(0))
        return jnp.sin(features.astype(jnp.float32)).sum(), (features, nnx.state(model, nnx.BatchStat))

    return jax.grad(compute_loss, has_aux=True)(params)


def split_model(model):
    return nnx.split(model, nnx.Param, nnx.BatchStat)


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * max(np.abs(b).max(), 0.1))


@pytest.mark.parametrize("name", BUILT_IN_BACKBONES)
def test_stage_modules_partition_tensors(name):
    backbone = build_backbone(name, rngs=None)

    def list_variable_ids(module):
        return [id(node) for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)]

    staged = [
        variable for stage in backbone.get_stage_modules() for module in stage for variable in list_variable_ids(module)
    ]
    assert sorted(staged) == sorted(list_variable_ids(backbone))


def test_vgg19_four_stages_equal_first_15_keras_layers():
    stages = build_backbone("vgg19", rngs=None).stages[:4]
    layers = [layer for stage in stages for layer in stage.get_layers() if isinstance(layer, Conv | MaxPool)]
    assert 1 + len(layers) == 15  # Keras counts the input, and no ReLU.


@pytest.mark.parametrize(("name", "side"), MIN_SIDES.items())
def test_backbone_validates_min_image_size(name, side):
    backbone = build_backbone(name, (side, side), rngs=None)
    grid = nnx.eval_shape(
        lambda model: model.reshape_to_grid(model.forward_features(make_images(2, (side, side)))), backbone
    )
    assert grid.shape == (2, 1, 1, backbone.num_features)
    with pytest.raises(UserError, match=f"{name} needs images of at least {side}x{side}"):
        build_backbone(name, (224, side - 1), rngs=None)


def test_backbone_errors_name_invalid_value():
    with pytest.raises(UserError, match=r"no backbone named 'swin_t'.*swin_tiny"):
        build_backbone("swin_t", rngs=None)
    with pytest.raises(UserError, match=r"\(batch, 16, 16, 3\).*channels last"):
        build_backbone("swin_test", (16, 16), rngs=None)(np.zeros((1, 3, 16, 16)))


@pytest.mark.parametrize("name", ["swin_nano", "vit_tiny", "vgg19_attention", "resnetv2_50"])
def test_bfloat16_training_lowers_for_accelerators_with_float32_state(name):
    backbone = build_backbone(name, (36, 52), rngs=None, dtype=jnp.bfloat16, drop_path=0.1, remat=True)
    lowered = run_training_pass.trace(*split_model(backbone), make_images(2, (36, 52))).lower(
        lowering_platforms=("tpu", "cuda")
    )
    gradients, (features, statistics) = lowered.out_info
    assert (features.shape, features.dtype) == ((2, backbone.num_features), jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((gradients, statistics))} == {"float32"}
    matmuls = [line for line in lowered.as_text().splitlines() if re.search("dot_general|convolution", line)]
    # Only the expansion of the position bias, which asks for full precision, stays in float32.
    assert {line.endswith("bf16>") for line in matmuls if "HIGHEST" not in line} == {True}


def test_bfloat16_features_approximate_float32():
    features = [
        nnx.jit(type(m).__call__)(m, make_images(2, (20, 36)))
        for m in (build_small_swin(), build_small_swin(dtype="bfloat16"))
    ]
    assert 0 < np.abs(features[0] - features[1]).max() < 0.05


@pytest.mark.parametrize("build", [build_small_convnet, lambda remat: build_small_swin(remat=remat, drop_path=0.5)])
def test_remat_changes_no_gradient_or_statistic(build):
    saved, recomputed = (
        run_training_pass(*split_model(build(remat=remat)), make_images(4, (20, 36))) for remat in (False, True)
    )
    assert_close(recomputed, saved)


def test_batch_norm_updates_statistics_only_in_training():
    model, images = build_small_convnet(), make_images(4, (20, 36))
    run = nnx.jit(ConvNet.__call__)
    run(model, images)
    trained = jax.device_get(get_state_dict(nnx.state(model, nnx.BatchStat)))
    assert np.abs(trained["stages/1/block/body/n1/mean"]).min() > 0
    model.eval()
    assert_close(run(model, images[:1]), run(model, images)[:1])
    np.testing.assert_equal(jax.device_get(get_state_dict(nnx.state(model, nnx.BatchStat))), trained)


def test_stochastic_depth_drops_examples_and_preserves_mean():
    block = build_backbone("swin_test", (8, 8), rngs=None, drop_path=0.25).stages[1].blocks[0]
    scales = np.asarray(draw_branch_scales({(0,): block}, jax.random.key(0), 4000)[0,])
    np.testing.assert_allclose(np.unique(scales), [0, 4 / 3], rtol=1e-6)
    assert scales.mean() == pytest.approx(1, abs=0.03)
    assert abs(np.corrcoef(scales)[0, 1]) < 0.05
    with pytest.raises(ValueError, match="needs a key"):
        draw_branch_scales({(0,): block}, None, 4000)
    block.eval()
    assert draw_branch_scales({(0,): block}, None, 4000) == {(0,): (None, None)}


def test_initial_weights_are_independent_and_follow_the_seed():
    first, again = get_state_dict(build_small_swin()), get_state_dict(build_small_swin())
    other = get_state_dict(build_backbone("swin_nano", (20, 36), rngs=nnx.Rngs(1)))
    name = "stages/0/blocks/{}/mlp/fc1/kernel".format
    np.testing.assert_array_equal(first[name(0)], again[name(0)])
    for unrelated in (first[name(1)], other[name(0)]):
        assert abs(np.corrcoef(np.ravel(first[name(0)]), np.ravel(unrelated))[0, 1]) < 0.06
    assert np.std(np.asarray(first[name(0)])) == pytest.approx(0.02, rel=0.05)
    assert (set(first["norm/scale"].tolist()), set(first["norm/bias"].tolist())) == ({1}, {0})


def test_sharded_batch_matches_single_device_without_gathers():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("batch",))
    assert mesh.size == 4
    images = make_images(8, (20, 36))
    sharded = jax.device_put(images, jax.NamedSharding(mesh, jax.P("batch")))
    for graph, *state in map(split_model, (build_small_swin(drop_path=0.5), build_small_convnet())):
        compiled = run_training_pass.lower(graph, *state, sharded).compile()
        assert not any(word in compiled.as_text() for word in ("all-gather", "all-to-all", "collective-permute"))
        assert_close(compiled(*state, sharded), run_training_pass(graph, *state, images))
