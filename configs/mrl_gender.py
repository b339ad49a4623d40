"""Paper 1's question on MRL's gender labels. Sweep it over data prepared with --folds 5."""

from ml_collections import ConfigDict

from swin_flax.config import extend

ROWS = {
    "none": {},
    "film": {"model.conditioning": "film"},
    "shuffled": {"model.conditioning": "film", "data.shuffle_gender": True},
}


def get_config() -> ConfigDict:
    config = extend("mrl_swin_short")
    config.optimizer.head_learning_rate = 1e-3  # FiLM is not pretrained, and the run is short.
    config.train.steps_per_epoch = 150
    return config
