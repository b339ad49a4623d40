"""A temporal model in the monitor, over the monitor's own signals or over a frame model's embeddings."""

import concurrent.futures
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import MONITOR_SIGNALS
from swin_flax.inference.examples import Example, build_model_input, crop_example
from swin_flax.inference.model import Model
from swin_flax.inference.streaming import SequenceStream
from swin_flax.realtime.perception.face_analyzer import FaceClassifier
from swin_flax.realtime.records import EYE_TYPES, STORED_DECIMALS, TIME_EPSILON, Measurement

LEVEL_NAME = "drowsiness"  # Of an ordinal model without a positive class.
MIN_KNOWN_FRACTION = 0.5  # Of a window's rows, below which there is no level.
_MAX_HOLD_SECONDS = 1.0  # In a live source, rows that were skipped for longer than this are a gap.
_REPORT_INTERVAL_SECONDS = 0.2
_MAX_RATE_RATIO = 1.2

logger = logging.getLogger(__name__)


def find_encoder(model: Model, frame_models: Sequence[Any]) -> Any:
    """Returns the one of `frame_models` whose embeddings `model` reads, or None if it reads the monitor's signals.

    Raises:
        UserError: The monitor cannot compute the model's features.
    """
    sequence, rows = model.info.architecture.sequence, model.info.rows
    assert sequence and rows
    if not rows.encoder_fingerprint:
        if names := format_truncated_list(name for name in sequence.features if name not in MONITOR_SIGNALS):
            raise UserError(
                f"The temporal model reads {names}, which the monitor does not measure. Train it on the output of "
                f"`embed`, or on these columns of `monitor --output`: {', '.join(MONITOR_SIGNALS)}."
            )
        return None
    from swin_flax.inference.embedding import compute_encoder_fingerprint  # It imports JAX.

    for frame_model in frame_models:
        if hasattr(frame_model, "classifier") and compute_encoder_fingerprint(frame_model) == rows.encoder_fingerprint:
            return frame_model
    raise UserError(
        "The temporal model reads a frame model's embeddings. Add another --model: the workdir or bundle that `embed` "
        "ran, with the same weights. An export has no embeddings."
    )


class TemporalClassifier:
    """Reports a level from 0 to 1: the positive class's probability, or the expected value on an ordinal scale.

    In a recording a row is every `frame_step`-th frame, as in training. A live source drops frames, so its rows follow
    the clock, and the models run in a background thread.
    """

    def __init__(self, model: Model, encoder: Any, gender: str, attributes: Mapping[str, str], live: bool) -> None:
        info, self._encoder, self._driver = model.info, encoder, (gender, attributes)
        assert info.rows is not None
        self._frame_step, self._row_seconds = info.rows.frame_step, info.rows.row_seconds
        is_conditioned = info.architecture.conditioning != "none"
        own_attributes = {
            k: v for k, v in attributes.items() if is_conditioned and k == info.architecture.condition.attribute
        }
        self._stream = SequenceStream(model, gender=gender, attributes=own_attributes)
        values = np.array(info.class_values or [name == info.positive_class for name in info.class_names], float)
        self._class_levels = (values - values.min()) / np.ptp(values)
        self._executor = concurrent.futures.ThreadPoolExecutor(1) if live else None
        self._pending: concurrent.futures.Future[float | None] | None = None
        self._frame_count, self._row_index, self._start_time, self._report_time = 0, -1, math.nan, -math.inf
        self._stream.predict_probabilities()  # The models compile here, before the first frame.
        if encoder:
            self._embed_example(FaceClassifier(encoder, gender, attributes).warmup_example)

    def poll(self, measurement: Measurement, image: Image | None, face: Face | None) -> float | None:
        """Takes each frame once. Returns the level if a prediction has completed since the last call."""
        level, time = None, measurement.time
        if self._pending and self._pending.done():
            level, self._pending = self._pending.result(), None
        row_index = self._find_row_index(time)
        if self._pending or row_index <= self._row_index:
            return level
        row_count, self._row_index = row_index - self._row_index, row_index
        if is_due := time - self._report_time >= _REPORT_INTERVAL_SECONDS - TIME_EPSILON:
            self._report_time = time
        row = self._extract_row(measurement, image, face)
        if not self._executor:
            return self._advance_stream(row, row_count, is_due)
        self._pending = self._executor.submit(self._advance_stream, row, row_count, is_due)
        return level

    def _find_row_index(self, time: float) -> int:
        frame_index, self._frame_count = self._frame_count, self._frame_count + 1
        self._start_time = self._start_time if frame_index else time
        elapsed = time - self._start_time
        if self._row_seconds and self._executor:
            return round(elapsed / self._row_seconds)
        if self._row_seconds and frame_index == self._frame_step * self._stream.window:
            expected = self._row_seconds * self._stream.window
            if not 1 / _MAX_RATE_RATIO <= elapsed / expected <= _MAX_RATE_RATIO:
                text = "The temporal model's window spans %.1f s at this frame rate, and spanned %.1f s in training."
                logger.warning(text, elapsed, expected)
        return frame_index // self._frame_step

    def _extract_row(self, measurement: Measurement, image: Image | None, face: Face | None) -> Any:
        """Returns the signals as frames.csv holds them, the crops to embed, or None for a gap."""
        if self._encoder:
            return crop_example(self._encoder.info, image, face, *self._driver) if image is not None and face else None
        signals: dict[str, Any] = vars(measurement) | dict(zip(EYE_TYPES, measurement.eyes, strict=True))
        return [signals[name] and round(signals[name], STORED_DECIMALS) for name in self._stream.feature_names]

    def _embed_example(self, example: Example) -> np.ndarray:
        """Averages over the views, as `embed` does."""
        return self._encoder.compute_embeddings(*build_model_input(self._encoder.info.architecture, [example])).mean(0)

    def _advance_stream(self, row: Any, row_count: int, should_predict: bool) -> float | None:
        values = self._embed_example(row) if isinstance(row, Example) else row
        is_held = (row_count - 1) * (self._row_seconds or 0) <= _MAX_HOLD_SECONDS
        for _ in range(min(row_count - 1, self._stream.window)):
            self._stream.append_row(values if is_held else None)
        self._stream.append_row(values)
        if not should_predict or self._stream.known_fraction < MIN_KNOWN_FRACTION:
            return None
        return round(float(self._stream.predict_probabilities() @ self._class_levels), STORED_DECIMALS)
