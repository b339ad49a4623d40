"""The candidates for UTA-RLDD's blink sequences. tools/uta_rldd.py selects among them within each fold."""

from ml_collections import ConfigDict

from swin_flax.config import extend

ROWS = {
    f"{name}_{window}": {"model.temporal": name, "data.window": window}
    for name in ("gru", "tcn", "transformer", "mean")
    for window in (16, 48)
}


def get_config() -> ConfigDict:
    config = extend("temporal")
    # Drowsy recordings have more blinks, and the metric counts each recording once.
    config.data.most_per_subject = 4
    config.model.temporal_dim = 16
    config.model.temporal_depth = 1
    config.model.dropout = 0.2
    config.optimizer.weight_decay = 0.1
    config.train.epochs = 3
    config.train.steps_per_epoch = 80
    config.train.report = False
    return config
