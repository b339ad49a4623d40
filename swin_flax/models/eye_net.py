"""A small plain convolutional network for one eye, the backbone of the packaged model.

It has no depthwise layers: at this size they save little in ONNX Runtime, and XLA trains them slowly on a CPU.
"""

from flax import nnx

from swin_flax.models.backbone import BackboneOptions
from swin_flax.models.baselines.convnet import ConvNet, Layer, Sequential
from swin_flax.models.baselines.convolution import BatchNorm, Conv
from swin_flax.models.initializer import Initializer

# Each stage halves the grid: its channels, kernel size and depth.
STAGES = ((16, 5, 1), (48, 3, 2), (80, 3, 2), (112, 3, 2))


def build_eye_net(options: BackboneOptions, init: Initializer) -> ConvNet:
    in_channels = 3
    stages: list[dict[str, Layer]] = []
    for channels, kernel_size, depth in STAGES:
        stages.append({})
        for index in range(depth):
            conv = Conv(in_channels, channels, kernel_size, init, stride=1 if index else 2)
            stages[-1][f"block{index}"] = Sequential(conv=conv, bn=BatchNorm(channels, init), relu=nnx.relu)
            in_channels = channels
    return ConvNet(options, stages, num_features=in_channels)
