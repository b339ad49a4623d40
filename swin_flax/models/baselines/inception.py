"""InceptionV3 (Szegedy et al., 2016) and Inception-ResNet-V2 (Szegedy et al., 2017)."""

from functools import partial
from typing import NamedTuple

from flax import nnx

from swin_flax.models.backbone import INCEPTION_STATISTICS, BackboneOptions
from swin_flax.models.baselines.convnet import ConcatBranches, ConvNet, Layer, ResidualBlock, Sequential
from swin_flax.models.baselines.convolution import AveragePool, BatchNorm, Conv, MaxPool
from swin_flax.models.initializer import Initializer

MIN_SIDE = 75
MAX_POOL = MaxPool(3, 2)
AVERAGE_POOL = AveragePool(3, 1, 1)
ROW7, COLUMN7, ROW3, COLUMN3 = (1, 7), (7, 1), (1, 3), (3, 1)


class ConvSpec(NamedTuple):
    """A convolution with its BatchNorm and ReLU."""

    out_channels: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    padded: bool = True


def build_inception_v3(options: BackboneOptions, init: Initializer) -> ConvNet:
    def build_grid35(in_channels: int, pooled: int) -> Layer:
        build_branch = partial(_build_branch, init, in_channels)
        return ConcatBranches(
            branch1x1=build_branch(ConvSpec(64)),
            branch5x5=build_branch(ConvSpec(48), ConvSpec(64, 5)),
            branch3x3dbl=build_branch(ConvSpec(64), ConvSpec(96, 3), ConvSpec(96, 3)),
            branch_pool=Sequential(pool=AVERAGE_POOL, body=build_branch(ConvSpec(pooled))),
        )

    def build_grid17(mid_channels: int) -> Layer:
        build_branch = partial(_build_branch, init, 768)
        row, column = ConvSpec(mid_channels, ROW7), ConvSpec(mid_channels, COLUMN7)
        return ConcatBranches(
            branch1x1=build_branch(ConvSpec(192)),
            branch7x7=build_branch(ConvSpec(mid_channels), row, ConvSpec(192, COLUMN7)),
            branch7x7dbl=build_branch(ConvSpec(mid_channels), column, row, column, ConvSpec(192, ROW7)),
            branch_pool=Sequential(pool=AVERAGE_POOL, body=build_branch(ConvSpec(192))),
        )

    def build_split_block() -> Layer:
        return ConcatBranches(
            a=_build_branch(init, 384, ConvSpec(384, ROW3)), b=_build_branch(init, 384, ConvSpec(384, COLUMN3))
        )

    def build_grid8(in_channels: int) -> Layer:
        build_branch = partial(_build_branch, init, in_channels)
        return ConcatBranches(
            branch1x1=build_branch(ConvSpec(320)),
            branch3x3=Sequential(build_branch(ConvSpec(384)), build_split_block()),
            branch3x3dbl=Sequential(
                build_branch(ConvSpec(448)), _build_branch(init, 448, ConvSpec(384, 3)), build_split_block()
            ),
            branch_pool=Sequential(pool=AVERAGE_POOL, body=build_branch(ConvSpec(192))),
        )

    reduction17 = ConcatBranches(
        branch3x3=_build_branch(init, 288, _make_strided_spec(384)),
        branch3x3dbl=_build_branch(init, 288, ConvSpec(64), ConvSpec(96, 3), _make_strided_spec(96)),
        pool=MAX_POOL,
    )
    reduction8 = ConcatBranches(
        branch3x3=_build_branch(init, 768, ConvSpec(192), _make_strided_spec(320)),
        branch7x7x3=_build_branch(
            init, 768, ConvSpec(192), ConvSpec(192, ROW7), ConvSpec(192, COLUMN7), _make_strided_spec(192)
        ),
        pool=MAX_POOL,
    )
    return _build_network(
        options,
        _build_stem(init),
        {"mixed_5b": build_grid35(192, 32), "mixed_5c": build_grid35(256, 64), "mixed_5d": build_grid35(288, 64)},
        {
            "mixed_6a": reduction17,
            **{f"mixed_6{c}": build_grid17(n) for c, n in zip("bcde", (128, 160, 160, 192), strict=True)},
        },
        {"mixed_7a": reduction8, "mixed_7b": build_grid8(1280), "mixed_7c": build_grid8(2048)},
        num_features=2048,
    )


def build_inception_resnet_v2(options: BackboneOptions, init: Initializer) -> ConvNet:
    def build_branches(in_channels: int, *branch_specs: list[ConvSpec], **rest: Layer) -> Layer:
        return ConcatBranches(
            **{f"branch{index}": _build_branch(init, in_channels, *specs) for index, specs in enumerate(branch_specs)},
            **rest,
        )

    def build_residual(num_features: int, branch_specs: list[list[ConvSpec]], scale: float, relu: bool = True) -> Layer:
        projection = Conv(sum(specs[-1].out_channels for specs in branch_specs), num_features, 1, init, bias=True)
        return ResidualBlock(
            Sequential(body=build_branches(num_features, *branch_specs), conv2d=projection), scale=scale, relu=relu
        )

    pooled = Sequential(AveragePool(3, 1, 1, count_padding=False), _build_branch(init, 192, ConvSpec(64)))
    reduction35 = build_branches(
        192,
        [ConvSpec(96)],
        [ConvSpec(48), ConvSpec(64, 5)],
        [ConvSpec(64), ConvSpec(96, 3), ConvSpec(96, 3)],
        branch3=pooled,
    )
    reduction17 = build_branches(
        320, [_make_strided_spec(384)], [ConvSpec(256), ConvSpec(256, 3), _make_strided_spec(384)], pool=MAX_POOL
    )
    deep = [ConvSpec(256), ConvSpec(288, 3), _make_strided_spec(320)]
    reduction8 = build_branches(
        1088, [ConvSpec(256), _make_strided_spec(384)], [ConvSpec(256), _make_strided_spec(288)], deep, pool=MAX_POOL
    )
    grid35 = [[ConvSpec(32)], [ConvSpec(32), ConvSpec(32, 3)], [ConvSpec(32), ConvSpec(48, 3), ConvSpec(64, 3)]]
    grid17 = [[ConvSpec(192)], [ConvSpec(128), ConvSpec(160, ROW7), ConvSpec(192, COLUMN7)]]
    grid8 = [[ConvSpec(192)], [ConvSpec(192), ConvSpec(224, ROW3), ConvSpec(256, COLUMN3)]]
    last = {
        "block8": build_residual(2080, grid8, 1.0, relu=False),
        "conv2d_7b": _build_branch(init, 2080, ConvSpec(1536)),
    }
    return _build_network(
        options,
        _build_stem(init),
        {"mixed_5b": reduction35, **{f"n{index}": build_residual(320, grid35, 0.17) for index in range(10)}},
        {"mixed_6a": reduction17, **{f"n{index}": build_residual(1088, grid17, 0.1) for index in range(20)}},
        {"mixed_7a": reduction8, **{f"n{index}": build_residual(2080, grid8, 0.2) for index in range(9)}, **last},
        num_features=1536,
    )


def _build_network(options: BackboneOptions, *stages: dict[str, Layer], num_features: int) -> ConvNet:
    model = ConvNet(options, list(stages), num_features=num_features, min_side=MIN_SIDE)
    model.mean = model.std = INCEPTION_STATISTICS
    return model


def _build_stem(init: Initializer) -> dict[str, Layer]:
    return {
        "conv2d_1a": _build_branch(init, 3, _make_strided_spec(32)),
        "conv2d_2a": _build_branch(init, 32, ConvSpec(32, 3, padded=False)),
        "conv2d_2b": _build_branch(init, 32, ConvSpec(64, 3)),
        "pool1": MAX_POOL,
        "conv2d_3b": _build_branch(init, 64, ConvSpec(80)),
        "conv2d_4a": _build_branch(init, 80, ConvSpec(192, 3, padded=False)),
        "pool2": MAX_POOL,
    }


def _make_strided_spec(out_channels: int) -> ConvSpec:
    return ConvSpec(out_channels, 3, stride=2, padded=False)


def _build_branch(init: Initializer, in_channels: int, *specs: ConvSpec) -> Layer:
    layers = []
    for out_channels, size, stride, padded in specs:
        conv = Conv(in_channels, out_channels, size, init, stride=stride, padded=padded)
        layers.append(Sequential(conv=conv, bn=BatchNorm(out_channels, init, epsilon=1e-3), relu=nnx.relu))
        in_channels = out_channels
    return Sequential(*layers) if len(layers) > 1 else layers[0]
