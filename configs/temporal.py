"""A causal temporal model over the rows that `prepare --dataset features` wrote."""

from ml_collections import ConfigDict

from swin_flax.config import defaults

ROWS = {name: {"model.temporal": name} for name in ("gru", "tcn", "transformer", "mean")}


def get_config() -> ConfigDict:
    config = defaults()
    config.data.augmentation = "none"
    config.data.batch_size = 64
    config.model.temporal = "gru"
    config.model.pretrained = False
    config.model.dropout = 0.1
    config.optimizer.learning_rate = 3e-3
    config.train.epochs = 20
    return config
