"""The host-side training state: its position, early stopping and the plateau schedule."""

import dataclasses
from typing import Any, Self

from ml_collections import ConfigDict

# The field of each key of progress.json. Keys and their order enter the checkpoint's checksum, so they never change.
_FIELDS_BY_KEY = {
    "step": "step",
    "validated_step": "validated_step",
    "best_epoch": "best_epoch",
    "best_validation": "best_validation",
    "epochs_since_best": "epochs_since_best",
    "plateau_scale": "plateau_scale",
    "log_rows": "log_row_count",
    "unlogged": "metric_sums",
}


@dataclasses.dataclass
class Progress:
    step: int = 0
    validated_step: int = 0
    best_epoch: int = 0
    best_validation: dict[str, float] = dataclasses.field(default_factory=dict)
    epochs_since_best: int = 0
    plateau_scale: float = 1.0
    log_row_count: int = 0
    # Sums over the steps since the last log row.
    metric_sums: dict[str, float] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, field) for key, field in _FIELDS_BY_KEY.items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{field: stored[key] for key, field in _FIELDS_BY_KEY.items()})

    def record_validation(self, epoch: int, metrics: dict[str, float], optimizer: ConfigDict) -> bool:
        """Returns whether this is the best epoch so far."""
        self.validated_step = self.step
        if not self.best_validation or metrics["loss"] < self.best_validation["loss"]:
            self.best_epoch, self.best_validation, self.epochs_since_best = epoch, metrics, 0
            return True
        self.epochs_since_best += 1
        if optimizer.schedule == "plateau" and self.epochs_since_best % optimizer.plateau_patience == 0:
            self.plateau_scale *= optimizer.plateau_factor
        return False

    def should_stop_early(self, patience: int) -> bool:
        return 0 < patience <= self.epochs_since_best
