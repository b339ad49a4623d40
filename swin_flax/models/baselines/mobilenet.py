"""MobileNetV2 (Sandler et al., 2018)."""

from flax import nnx

from swin_flax.models.backbone import BackboneOptions
from swin_flax.models.baselines.convnet import ConvNet, Layer, ResidualBlock, Sequential
from swin_flax.models.baselines.convolution import BatchNorm, Conv
from swin_flax.models.initializer import Initializer

# Each group of blocks: its stage, channels, depth and first stride.
GROUPS = ((0, 16, 1, 1), (0, 24, 2, 2), (1, 32, 3, 2), (2, 64, 4, 2), (2, 96, 3, 1), (3, 160, 3, 2), (3, 320, 1, 1))
EXPANSION = 6
NUM_FEATURES = 1280


def build_mobilenetv2(options: BackboneOptions, init: Initializer) -> ConvNet:
    in_channels = 32
    stem: dict[str, Layer] = {"conv_stem": Conv(3, in_channels, 3, init, stride=2), "bn1": BatchNorm(in_channels, init)}
    stages = [stem | {"relu": nnx.relu6}, {}, {}, {}]
    for group, (stage, out_channels, depth, stride) in enumerate(GROUPS):
        for index in range(depth):
            block = (
                _build_inverted_block(in_channels, out_channels, 1 if index else stride, init)
                if group
                else _build_separable_block(in_channels, out_channels, init)
            )
            stages[stage][f"block{group}_{index}"] = ResidualBlock(block) if index else block
            in_channels = out_channels
    stages[-1] |= {
        "conv_head": Conv(in_channels, NUM_FEATURES, 1, init),
        "bn2": BatchNorm(NUM_FEATURES, init),
        "relu": nnx.relu6,
    }
    return ConvNet(options, stages, num_features=NUM_FEATURES)


def _build_separable_block(in_channels: int, out_channels: int, init: Initializer) -> Layer:
    return Sequential(
        conv_dw=Conv(in_channels, in_channels, 3, init, groups=in_channels),
        bn1=BatchNorm(in_channels, init),
        relu=nnx.relu6,
        conv_pw=Conv(in_channels, out_channels, 1, init),
        bn2=BatchNorm(out_channels, init),
    )


def _build_inverted_block(in_channels: int, out_channels: int, stride: int, init: Initializer) -> Layer:
    mid_channels = EXPANSION * in_channels
    return Sequential(
        conv_pw=Conv(in_channels, mid_channels, 1, init),
        bn1=BatchNorm(mid_channels, init),
        relu1=nnx.relu6,
        conv_dw=Conv(mid_channels, mid_channels, 3, init, stride=stride, groups=mid_channels),
        bn2=BatchNorm(mid_channels, init),
        relu2=nnx.relu6,
        conv_pwl=Conv(mid_channels, out_channels, 1, init),
        bn3=BatchNorm(out_channels, init),
    )
