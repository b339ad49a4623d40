"""A temporal head on the cached embeddings of paper 1's SWT-DD-3S, with FiLM on gender and the paper's MLP head."""

from ml_collections import ConfigDict

from swin_flax.config import extend

ROWS = {
    "gru": {},
    "tcn": {"model.temporal": "tcn"},
    "transformer": {"model.temporal": "transformer"},
    "mean": {"model.temporal": "mean"},
    "agnostic": {"model.conditioning": "none"},
}


def get_config() -> ConfigDict:
    config = extend("temporal")
    config.data.window = 60  # 10 s of every fifth frame at 30 frames/s.
    config.model.temporal_dim = 64
    config.model.head = "mlp"
    config.model.hidden = 224
    config.model.conditioning = "film"
    config.optimizer.learning_rate = 3e-4
    return config
