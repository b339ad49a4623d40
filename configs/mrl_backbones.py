"""Backbones on one small budget, for a sweep: 100 steps of 32 at 80 px, all with Swin's learning rate."""

from ml_collections import ConfigDict

from swin_flax.config import extend

_NAMES = ("swin_tiny", "vit_tiny", "deit_tiny", "resnet50", "mobilenetv2", "inception_v3")
ROWS = {name: {"model.backbone": name} for name in _NAMES} | {
    "vit_base": {"model.backbone": "vit_base", "model.pretrained": "google/vit-base-patch16-224"}
}


def get_config() -> ConfigDict:
    config = extend("mrl_swin_short")
    config.model.image_size = 80  # InceptionV3 needs 75.
    config.optimizer.average = "none"
    config.optimizer.head_learning_rate = 1e-3
    config.train.steps_per_epoch = 100
    return config
