"""Swin-T at 48 px, for up to six passes over all of MRL."""

from ml_collections import ConfigDict

from swin_flax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.grey = True
    config.data.normalisation = "per_crop"
    config.data.batch_size = 64
    config.model.streams = ("eye",)
    config.model.image_size = 48
    config.optimizer.learning_rate = 2e-4
    config.optimizer.weight_decay = 0.05
    config.optimizer.warmup_epochs = 0.2
    config.optimizer.average = "ema"
    config.optimizer.ema_decay = 0.998
    config.loss.label_smoothing = 0.02
    config.train.epochs = 6
    config.train.patience = 2
    config.compute.cpu_bfloat16 = True
    return config
