"""Three small Swin-T streams for any manifest of face frames. It needs no gender."""

from ml_collections import ConfigDict

from swin_flax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.model.streams = ("eyes", "mouth", "face")
    config.model.image_size = 64
    config.model.sizes.eyes = (32, 96)
    config.model.fusion = "concat"
    config.model.freeze = 2
    config.data.batch_size = 16
    config.optimizer.learning_rate = 5e-5
    config.optimizer.head_learning_rate = 5e-4
    config.loss.label_smoothing = 0.05
    config.train.epochs = 5
    return config
