"""A temporal model over rows that arrive one at a time."""

import os
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from input_pipeline.windows import compute_window_offsets
from swin_flax.core.conditions import UNKNOWN
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import FEATURE_STREAM
from swin_flax.inference.examples import predict_batch, resolve_attributes
from swin_flax.inference.loading import open_model
from swin_flax.inference.model import Model


class SequenceStream:
    """Holds the last window of one recording, and predicts what `evaluate` predicts for the window's last row.

    Args:
        model: A temporal model's workdir, bundle or export.
        gender: The driver's gender, for a model that is conditioned on it.
        attributes: The driver's other attributes.

    Attributes:
        feature_names: The features of a row, in order.
        class_names: The classes of `predict_probabilities`, in order.

    Raises:
        UserError: `model` is not a temporal model, or is not conditioned on one of `attributes`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        gender: str = UNKNOWN,
        attributes: Mapping[str, object] | None = None,
    ) -> None:
        self._model = open_model(model) if isinstance(model, str | os.PathLike) else model
        info = self._model.info
        if (sequence := info.architecture.sequence) is None:
            raise UserError(f"The {info.architecture.backbone} model reads images, and not rows. Use swin_flax.load.")
        self.feature_names, self.class_names, self.window = sequence.features, info.class_names, sequence.window
        condition = info.architecture.condition.encode_example(*resolve_attributes([info], gender, attributes))
        self._condition = np.array([condition], np.int32)
        self._rows = np.full((self.window, len(self.feature_names)), np.nan, np.float32)  # A ring buffer.
        self._row_count = 0

    @property
    def known_fraction(self) -> float:
        """The fraction of the window's rows that have arrived and have a known value."""
        return float(np.mean(~np.isnan(self._rows).all(axis=1)))

    def append_row(self, values: ArrayLike | None) -> None:
        """Adds a row of raw feature values, in which NaN or None is unknown. `values=None` adds a gap of one row."""
        if values is None and not self._row_count:  # A recording starts at its first row.
            return
        row = np.full(len(self.feature_names), np.nan) if values is None else np.asarray(values, np.float32)
        if row.shape != self._rows.shape[1:] or np.isinf(row).any():
            raise UserError(
                f"A row must have {len(self.feature_names)} finite or NaN values "
                f"({format_truncated_list(self.feature_names)}), and values is {row!r:.100}."
            )
        self._rows[self._row_count % self.window] = row
        self._row_count += 1

    def predict_probabilities(self) -> Float[np.ndarray, " classes"]:
        """Returns the class probabilities at the last row. Before the first row, all values count as unknown."""
        offsets = compute_window_offsets(np.array([max(0, self._row_count - 1)]), self.window)
        return predict_batch(self._model, {FEATURE_STREAM: self._rows[offsets % self.window][None]}, self._condition)[0]
