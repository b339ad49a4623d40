"""Open or closed from one small grey eye crop: Swin-T on MRL, in minutes on a CPU."""

from ml_collections import ConfigDict

from swin_flax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.grey = True
    config.data.normalisation = "per_crop"
    config.data.augmentation = "infrared"
    config.data.most_per_subject = 200
    config.model.streams = ("eye",)
    config.model.image_size = 64
    config.model.eye_zoom = (1.7, 1.2)  # Leaves out most of the brow, the cheek and the rims of glasses.
    config.optimizer.learning_rate = 1.5e-4
    config.optimizer.weight_decay = 0.05
    config.optimizer.average = "ema"
    config.optimizer.ema_decay = 0.99
    config.loss.label_smoothing = 0.05
    config.train.steps_per_epoch = 300
    config.train.epochs = 3
    config.compute.cpu_bfloat16 = True
    return config
