"""Paper 1's ablation search (Algorithm 1), for `sweep`. The refinement tries adjacent values of each tuple."""

from ml_collections import ConfigDict

from swin_flax.config import extend

SEARCH = {
    "model.image_size": (96, 128, 160, 224, 256),
    "model.streams": (("eyes",), ("eyes", "mouth")),
    "model.fusion": ("attention", "sum", "concat"),
    "model.head": ("linear", "mlp"),
    "model.hidden": (256, 384, 512),
    "model.dropout": (0.0, 0.05, 0.1, 0.2, 0.25),
    "model.pretrained": (False, True),
    "model.freeze": (0, 2, "all"),
    "data.augmentation": ("light", "heavy"),
    "optimizer.name": ("adamw", "sgd"),
    "optimizer.schedule": ("cosine", "plateau"),
    "optimizer.learning_rate": (1e-5, 1e-4, 1e-3),
}


def get_config() -> ConfigDict:
    return extend("swt_dd_2s")
