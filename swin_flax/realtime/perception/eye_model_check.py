"""Rejects an eye model that would raise false alarms or miss closures on a cabin camera.

Eye data sets such as MRL have no lowered gaze, no glare and no occluded eye. A model trained only on them is accurate
on its test split, and classifies those eyes as closed with high confidence.
"""

import cv2
import numpy as np

from input_pipeline.synthetic_eyes import render_eye
from swin_flax.core.errors import UserError
from swin_flax.inference.examples import Example, classify_examples
from swin_flax.inference.model import Model
from swin_flax.realtime.settings import MonitorSettings

_SAMPLE_COUNT = 64  # Of each condition.
_SEED = 1  # tools.eye_model renders its training images with seed 0.


def validate_eye_model(model: Model) -> None:
    """Scores a single-eye model on synthetic eyes, at the default thresholds.

    A model that was trained on crops from a face detector has seen the monitor's own input, and is not scored.

    Raises:
        UserError: An error rate exceeds its limit.
    """
    if model.info.detector or list(model.info.architecture.streams) != ["eye"]:
        return
    rng, settings = np.random.default_rng(_SEED), MonitorSettings()

    def predict_closed(is_closed: bool, is_occluded: bool) -> np.ndarray:
        crops = (
            cv2.cvtColor(render_eye(rng, is_closed, is_occluded), cv2.COLOR_GRAY2RGB) for _ in range(_SAMPLE_COUNT)
        )
        # The monitor's own batch size, so that a JAX model compiles once.
        rows = classify_examples(model, ((None, Example({"eye": crop})) for crop in crops), batch_size=2)
        return np.array([probabilities for _, probabilities in rows])[:, model.info.class_names.index("closed")]

    opened, closed, occluded = predict_closed(False, False), predict_closed(True, False), predict_closed(False, True)
    errors_and_limits = {
        "open eyes are classified as closed": (opened >= settings.closed_above, 0.08),
        "open eyes are not classified as open": (opened > settings.open_below, 0.3),
        "closed eyes are not classified as closed": (closed < settings.closed_above, 0.15),
        "occluded eyes are classified as closed": (occluded >= settings.closed_above, 0.1),
        "occluded eyes are classified as open": (occluded <= settings.open_below, 0.15),
    }
    failures = [
        f"{errors.mean():.0%} of {description} (limit {limit:.0%})"
        for description, (errors, limit) in errors_and_limits.items()
        if errors.mean() > limit
    ]
    if failures:
        raise UserError(
            f"This eye model is not fit for the monitor. On synthetic cabin images, {' and '.join(failures)}. "
            "Omit --model to use the packaged one, or train one that is fit from your prepared data, in the "
            "repository's root: `python -m tools.eye_model --data SHARDS --workdir runs/my_eyes`."
        )
