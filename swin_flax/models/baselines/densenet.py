"""DenseNet-169 (Huang et al., 2017)."""

from flax import nnx

from swin_flax.models.backbone import BackboneOptions
from swin_flax.models.baselines.convnet import ConcatBranches, ConvNet, Layer, Sequential
from swin_flax.models.baselines.convolution import AveragePool, BatchNorm, Conv, MaxPool
from swin_flax.models.initializer import Initializer

DEPTHS = (6, 12, 32, 32)
GROWTH_RATE = 32


def build_densenet169(options: BackboneOptions, init: Initializer) -> ConvNet:
    channels = 64
    stem: dict[str, Layer] = {
        "conv0": Conv(3, channels, 7, init, stride=2),
        "norm0": BatchNorm(channels, init),
        "relu": nnx.relu,
        "pool": MaxPool(3, 2, 1),
    }
    stages = [stem, {}, {}, {}]
    for stage, depth in enumerate(DEPTHS):
        if stage:
            stages[stage][f"transition{stage}"] = _build_transition(channels, init)
            channels //= 2
        for index in range(depth):
            stages[stage][f"denselayer{index + 1}"] = _build_dense_layer(channels, init)
            channels += GROWTH_RATE
    stages[-1] |= {"norm5": BatchNorm(channels, init), "relu": nnx.relu}
    return ConvNet(options, stages, num_features=channels, min_side=29)


def _build_dense_layer(channels: int, init: Initializer) -> Layer:
    body = Sequential(
        norm1=BatchNorm(channels, init),
        relu1=nnx.relu,
        conv1=Conv(channels, 4 * GROWTH_RATE, 1, init),
        norm2=BatchNorm(4 * GROWTH_RATE, init),
        relu2=nnx.relu,
        conv2=Conv(4 * GROWTH_RATE, GROWTH_RATE, 3, init),
    )
    return ConcatBranches(shortcut=nnx.identity, body=body)


def _build_transition(channels: int, init: Initializer) -> Layer:
    return Sequential(
        norm=BatchNorm(channels, init),
        relu=nnx.relu,
        conv=Conv(channels, channels // 2, 1, init),
        pool=AveragePool(2, 2),
    )
