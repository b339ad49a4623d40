"""VGG19's convolutional features (Simonyan and Zisserman, 2015), with or without channel attention."""

from flax import nnx

from swin_flax.models.backbone import BackboneOptions
from swin_flax.models.baselines.convnet import ConvNet, Layer
from swin_flax.models.baselines.convolution import Conv, FeatureMaps, MaxPool
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import Linear

POOL = 0
# The fourth block is split in two, so that the first four stages are Keras' first 15 layers.
STAGES = ((64, 64, POOL), (128, 128, POOL), (*[256] * 4, POOL), (512,) * 3, (512, POOL), (*[512] * 4, POOL))


class ChannelGate(nnx.Module):
    def __init__(self, channels: int, init: Initializer) -> None:
        self.fc1 = Linear(channels, channels // 8, init)
        self.fc2 = Linear(channels // 8, channels, init)

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        return x * nnx.sigmoid(self.fc2(nnx.relu(self.fc1(x.mean(axis=(1, 2))))))[:, None, None]


def build_vgg19(options: BackboneOptions, init: Initializer, *, attention: bool = False) -> ConvNet:
    stages: list[dict[str, Layer]] = []
    in_channels, first_index = 3, 0
    for plan in STAGES:
        layers: list[Layer] = []
        for out_channels in plan:
            layers += (
                [MaxPool(2, 2)]
                if out_channels == POOL
                else [Conv(in_channels, out_channels, 3, init, bias=True), nnx.relu]
            )
            in_channels = out_channels or in_channels
        stages.append({f"n{index}": layer for index, layer in enumerate(layers, first_index)})
        first_index += len(layers)
    if attention:
        stages[-1]["gate"] = ChannelGate(in_channels, init)
    return ConvNet(options, stages, num_features=in_channels, min_side=32)
