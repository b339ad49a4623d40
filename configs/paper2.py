"""Paper 2's nine models on its three data sets. `paper2:mrl_swin` is one row; `paper2:cew_*` is a table."""

from typing import Any

from ml_collections import ConfigDict

from swin_flax.config import defaults

_STREAMS = {"mrl": "eye", "nthu_frames": "face", "cew": "eye"}
_CNN = {"optimizer.name": "adam", "optimizer.weight_decay": 0, "optimizer.schedule": "plateau"}
_VGG = _CNN | {
    "model.freeze": 4,  # Keras' first 15 layers.
    "model.head": "mlp",
    "model.hidden": (512, 256),
    "model.head_activation": "relu",
    "model.dropout": 0.5,
}
_MODELS: dict[str, dict[str, Any]] = {
    "vit": {"model.backbone": "vit_base", "optimizer.learning_rate": 5e-5},
    "swin": {
        "model.backbone": "swin_tiny",
        "model.dropout": 0.3,
        "optimizer.learning_rate": 1e-5,
        "optimizer.head_learning_rate": 1e-3,
        "optimizer.weight_decay": 1e-4,
        "optimizer.average": "swa",
        "loss.label_smoothing": 0.1,
    },
    **{name: _VGG | {"model.backbone": name} for name in ("vgg19_attention", "vgg19")},
    **{
        name: _CNN | {"model.backbone": name, "model.drop_path": 0}
        for name in ("densenet169", "resnetv2_50", "inception_resnet_v2", "inception_v3", "mobilenetv2")
    },
}

ROWS = {
    f"{data}_{model}": {"data.dir": f"data/{data}", "model.streams": (stream,)} | settings
    for data, stream in _STREAMS.items()
    for model, settings in _MODELS.items()
}


def get_config() -> ConfigDict:
    config = defaults()
    config.model.streams = ("eye",)
    config.optimizer.schedule = "constant"
    config.optimizer.warmup_epochs = 0
    return config
