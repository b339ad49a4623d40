"""A small gender-aware three-stream Swin on the synthetic set, which it generates."""

from ml_collections import ConfigDict

from swin_flax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.synthetic = True
    config.data.normalisation = "per_crop"
    config.data.augmentation = "none"
    config.model.backbone = "swin_nano"
    config.model.pretrained = False
    config.model.streams = ("eyes", "mouth", "face")
    config.model.image_size = 16
    config.model.sizes.eyes = (16, 48)
    config.model.head = "mlp"
    config.model.hidden = 64
    config.model.drop_path = 0.0
    config.model.conditioning = "film"
    config.optimizer.learning_rate = 1e-3
    config.train.epochs = 4
    return config
