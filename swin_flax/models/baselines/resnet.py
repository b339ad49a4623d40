"""ResNet-50 (He et al., 2016) and its pre-activation form, ResNet-50 V2."""

from collections.abc import Callable

from flax import nnx

from swin_flax.models.backbone import INCEPTION_STATISTICS, BackboneOptions
from swin_flax.models.baselines.convnet import ConvNet, Layer, ResidualBlock, Sequential
from swin_flax.models.baselines.convolution import BatchNorm, Conv, MaxPool
from swin_flax.models.initializer import Initializer

DEPTHS = (3, 4, 6, 3)
NUM_FEATURES = 2048


def build_resnet50(options: BackboneOptions, init: Initializer) -> ConvNet:
    stem: dict[str, Layer] = {"conv1": Conv(3, 64, 7, init, stride=2), "bn1": BatchNorm(64, init), "relu": nnx.relu}
    return ConvNet(options, _build_stages(stem, _build_bottleneck, init), num_features=NUM_FEATURES)


def build_resnetv2_50(options: BackboneOptions, init: Initializer) -> ConvNet:
    stages = _build_stages(
        {"stem": Sequential(conv=Conv(3, 64, 7, init, stride=2))}, _build_preactivation_bottleneck, init
    )
    stages[-1] |= {"norm": BatchNorm(NUM_FEATURES, init), "relu": nnx.relu}
    model = ConvNet(options, stages, num_features=NUM_FEATURES)
    model.mean = model.std = INCEPTION_STATISTICS
    return model


def _build_stages(
    stem: dict[str, Layer], block: Callable[[int, int, int, Initializer], Layer], init: Initializer
) -> list[dict[str, Layer]]:
    stages: list[dict[str, Layer]] = [stem | {"pool": MaxPool(3, 2, 1)}, {}, {}, {}]
    in_channels = 64
    for stage, depth in enumerate(DEPTHS):
        for index in range(depth):
            mid_channels = 64 << stage
            stages[stage][f"block{index}"] = block(in_channels, mid_channels, 2 if stage and not index else 1, init)
            in_channels = 4 * mid_channels
    return stages


def _build_bottleneck(in_channels: int, mid_channels: int, stride: int, init: Initializer) -> Layer:
    out_channels = 4 * mid_channels
    body = Sequential(
        conv1=Conv(in_channels, mid_channels, 1, init),
        bn1=BatchNorm(mid_channels, init),
        relu1=nnx.relu,
        conv2=Conv(mid_channels, mid_channels, 3, init, stride=stride),
        bn2=BatchNorm(mid_channels, init),
        relu2=nnx.relu,
        conv3=Conv(mid_channels, out_channels, 1, init),
        bn3=BatchNorm(out_channels, init, scale=0.0),  # Each block starts as the identity.
    )
    downsample = (
        Sequential(Conv(in_channels, out_channels, 1, init, stride=stride), BatchNorm(out_channels, init))
        if in_channels != out_channels
        else None
    )
    return ResidualBlock(body, downsample, relu=True)


def _build_preactivation_bottleneck(in_channels: int, mid_channels: int, stride: int, init: Initializer) -> Layer:
    out_channels = 4 * mid_channels
    activation: dict[str, Layer] = {"norm1": BatchNorm(in_channels, init), "relu1": nnx.relu}
    body: dict[str, Layer] = {
        "conv1": Conv(in_channels, mid_channels, 1, init),
        "norm2": BatchNorm(mid_channels, init),
        "relu2": nnx.relu,
        "conv2": Conv(mid_channels, mid_channels, 3, init, stride=stride),
        "norm3": BatchNorm(mid_channels, init),
        "relu3": nnx.relu,
        "conv3": Conv(mid_channels, out_channels, 1, init),
    }
    if in_channels == out_channels:
        return ResidualBlock(Sequential(**activation, **body))
    # A shortcut that projects starts after the first activation.
    return Sequential(
        **activation,
        body=ResidualBlock(
            Sequential(**body), Sequential(conv=Conv(in_channels, out_channels, 1, init, stride=stride))
        ),
    )
