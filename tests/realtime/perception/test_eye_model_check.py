import dataclasses

import numpy as np
import pytest

from swin_flax.core.errors import UserError
from swin_flax.inference.loading import open_model
from swin_flax.realtime.monitor import Monitor
from swin_flax.realtime.perception.eye_model_check import validate_eye_model


class TransformedModel:
    """The packaged model, with `transform` applied to P(closed)."""

    def __init__(self, transform):
        self._model, self._transform = open_model(None), transform
        self.info = self._model.info

    def predict_probabilities(self, images, gender):
        closed = self._transform(self._model.predict_probabilities(images, gender)[:, 1])
        return np.stack([1 - closed, closed], axis=1)


def test_validate_eye_model_accepts_packaged_model():
    validate_eye_model(open_model(None))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda closed: np.where(closed > 0.3, 1.0, 0.0), "occluded eyes are classified as closed"),
        (lambda closed: np.where(closed > 0.75, 1.0, 0.0), "occluded eyes are classified as open"),
        (lambda closed: closed / 2, "closed eyes are not classified as closed"),
    ],
)
def test_monitor_rejects_unfit_eye_model(transform, message):
    with pytest.raises(UserError, match=f"{message}.*tools.eye_model --data"):
        Monitor(TransformedModel(transform), detector="haar")


def test_monitor_skips_check_on_request_and_for_detector_crops():
    model = TransformedModel(np.ones_like)
    assert Monitor(model, detector="haar", check_model=False).analyzer.eye_classifier.model is model
    model.info = dataclasses.replace(model.info, detector="haar")
    assert Monitor(model).analyzer.eye_classifier.model is model
