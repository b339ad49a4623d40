"""Training configs: their settings, and the files that hold them."""

from swin_flax.config.experiments import extend
from swin_flax.config.settings import defaults

__all__ = ["defaults", "extend"]
