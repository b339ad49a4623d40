"""Paper 1's headline model, SWT-DD-3S (run s66): eyes, mouth and face, with FiLM on gender."""

from ml_collections import ConfigDict

from swin_flax.config import defaults

ROWS = {
    "gender_aware": {},
    "agnostic": {"model.conditioning": "none"},
    "shuffled_gender": {"data.shuffle_gender": True},
    # The paper's method section, which differs from its best runs.
    "method": {"model.fusion": "concat", "model.head": "linear", "model.dropout": 0, "optimizer.learning_rate": 1e-4},
}


def get_config() -> ConfigDict:
    config = defaults()
    config.model.streams = ("eyes", "mouth", "face")
    config.model.fusion = "sum"
    config.model.head = "mlp"
    config.model.hidden = 224
    config.model.dropout = 0.05
    config.model.conditioning = "film"
    config.optimizer.learning_rate = 1e-5
    config.train.epochs = 100
    return config
