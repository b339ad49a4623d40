"""A small Algorithm 1 search on the synthetic set, for `sweep`."""

from ml_collections import ConfigDict

from swin_flax.config import extend

SEARCH = {
    "model.fusion": ("sum", "concat"),
    "optimizer.learning_rate": (5e-4, 1e-3, 2e-3),
}


def get_config() -> ConfigDict:
    config = extend("quickstart")
    config.model.streams = ("eyes", "mouth")
    config.train.epochs = 2
    return config
