"""mrl_swin at 48 px and without zoom, for a third of the steps: about a minute on a CPU."""

from ml_collections import ConfigDict

from swin_flax.config import extend


def get_config() -> ConfigDict:
    config = extend("mrl_swin")
    config.model.image_size = 48
    config.model.eye_zoom = 1
    config.optimizer.warmup_epochs = 0.1
    config.train.epochs = 1
    return config
