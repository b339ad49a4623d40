"""The packaged eye-state model: a small CNN for infrared and visible-light cameras.

`python -m tools.eye_model` builds it.
"""

from ml_collections import ConfigDict

from swin_flax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.grey = True
    config.data.normalisation = "per_crop"
    config.data.augmentation = "cameras"
    config.data.batch_size = 64
    config.model.backbone = "eye_net"
    config.model.pretrained = False
    config.model.streams = ("eye",)
    config.model.image_size = 48
    config.optimizer.learning_rate = 3e-3
    config.optimizer.weight_decay = 0.05
    config.optimizer.warmup_epochs = 0.05
    config.loss.label_smoothing = 0.02
    config.train.steps_per_epoch = 8000
    config.train.epochs = 2
    config.train.patience = 0
    config.train.log_steps = 500
    config.train.checkpoint_minutes = 2
    config.train.report = False
    return config
