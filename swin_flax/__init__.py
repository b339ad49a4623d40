"""Driver drowsiness research in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Imported on first use, so that `--help` and ONNX inference never import JAX.
_LAZY_IMPORTS = {
    "Dataset": "input_pipeline.datasets.dataset",
    "Item": "input_pipeline.datasets.dataset",
    "Monitor": "swin_flax.realtime.monitor",
    "MonitorSettings": "swin_flax.realtime.settings",
    "SequenceStream": "swin_flax.inference.streaming",
    "UserError": "swin_flax.core.errors",
    "configure_runtime": "swin_flax.runtime",
    "create_backbone": "swin_flax.weights.pretrained",
    "create_loader": "swin_flax.training.custom_loop",
    "create_model": "swin_flax.training.custom_loop",
    "embed_dataset": "swin_flax.inference.embedding",
    "evaluate_model": "swin_flax.evaluation.model_evaluation",
    "load": "swin_flax.inference.predictor",
    "load_config": "swin_flax.config.experiments",
    "load_plugin": "swin_flax.core.plugins",
    "prepare_dataset": "swin_flax.prepare",
    "register_augmentation": "input_pipeline.augmentation",
    "register_backbone": "swin_flax.models.registry",
    "register_dataset": "input_pipeline.datasets.registry",
    "register_fusion": "swin_flax.models.fusion",
    "register_loss": "swin_flax.models.losses",
    "register_temporal_model": "swin_flax.models.temporal",
    "train_model": "swin_flax.training.job",
}
__all__ = list(_LAZY_IMPORTS)

if TYPE_CHECKING:  # The same names, for type checkers and editors.
    from input_pipeline.augmentation import register_augmentation as register_augmentation
    from input_pipeline.datasets.dataset import Dataset as Dataset
    from input_pipeline.datasets.dataset import Item as Item
    from input_pipeline.datasets.registry import register_dataset as register_dataset
    from swin_flax.config.experiments import load_config as load_config
    from swin_flax.core.errors import UserError as UserError
    from swin_flax.core.plugins import load_plugin as load_plugin
    from swin_flax.evaluation.model_evaluation import evaluate_model as evaluate_model
    from swin_flax.inference.embedding import embed_dataset as embed_dataset
    from swin_flax.inference.predictor import load as load
    from swin_flax.inference.streaming import SequenceStream as SequenceStream
    from swin_flax.models.fusion import register_fusion as register_fusion
    from swin_flax.models.losses import register_loss as register_loss
    from swin_flax.models.registry import register_backbone as register_backbone
    from swin_flax.models.temporal import register_temporal_model as register_temporal_model
    from swin_flax.prepare import prepare_dataset as prepare_dataset
    from swin_flax.realtime.monitor import Monitor as Monitor
    from swin_flax.realtime.settings import MonitorSettings as MonitorSettings
    from swin_flax.runtime import configure_runtime as configure_runtime
    from swin_flax.training.custom_loop import create_loader as create_loader
    from swin_flax.training.custom_loop import create_model as create_model
    from swin_flax.training.job import train_model as train_model
    from swin_flax.weights.pretrained import create_backbone as create_backbone


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'swin_flax' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
