"""Paper 1's two-stream model, SWT-DD-2S (run s32): eyes and mouth, with FiLM on gender."""

from ml_collections import ConfigDict

from swin_flax.config import extend
from swin_flax.config.experiments import load_experiment

ROWS = load_experiment("swt_dd_3s").rows


def get_config() -> ConfigDict:
    config = extend("swt_dd_3s")
    config.model.streams = ("eyes", "mouth")
    config.model.hidden = 256
    return config
