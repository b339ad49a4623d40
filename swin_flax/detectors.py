"""Face detectors by name. Only RetinaFace imports JAX."""

from typing import TYPE_CHECKING

from swin_flax.core.errors import UserError

if TYPE_CHECKING:
    from input_pipeline.faces.face import Detector

DETECTORS = ("yunet", "retinaface", "haar")


def create_detector(name: str) -> "Detector":
    if name == "yunet":
        from input_pipeline.faces.yunet import YuNet

        return YuNet()
    if name == "haar":
        from input_pipeline.faces.haar import Haar

        return Haar()
    if name == "retinaface":
        from swin_flax.weights.retinaface import load_detector

        return load_detector()
    raise UserError(f"detector={name!r} is not one of {', '.join(DETECTORS)}.")
