"""Flags and setup shared by the commands that run or evaluate a trained model."""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from swin_flax.core.conditions import GENDER, UNKNOWN, normalize_attribute_name
from swin_flax.core.labels import SEATS, parse_gender
from swin_flax.detectors import DETECTORS
from swin_flax.ops import KERNEL_CHOICES

if TYPE_CHECKING:
    from swin_flax.inference.model import Model
    from swin_flax.inference.predictor import Predictor

logger = logging.getLogger(__name__)


class _StoreAttribute(argparse.Action):
    """Collects repeated NAME=VALUE arguments into a dict."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: str | None = None) -> None:
        name, _, value = text.partition("=")
        name, attributes = normalize_attribute_name(name), dict(getattr(namespace, self.dest))
        if not name or not value.strip():
            raise argparse.ArgumentError(self, f"{text!r} is not NAME=VALUE, such as glasses=yes")
        if attributes.setdefault(name, value) != value:
            raise argparse.ArgumentError(self, f"{name} is given as both {attributes[name]} and {value}")
        setattr(namespace, self.dest, attributes)


def add_attribute_flag(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument(
        "--attribute", dest="attributes", action=_StoreAttribute, default={}, metavar="NAME=VALUE", help=help_text
    )


def add_input_flags(parser: argparse.ArgumentParser, every: int) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="FILE_OR_DIRECTORY", help="images, videos, or directories of them")
    add("--cropped", action="store_true", help="the images are crops, such as single eyes: skip face detection")
    add("--every", type=int, default=every, metavar="N", help="take every Nth frame of a video (default: %(default)s)")
    add_driver_flags(parser)


def add_driver_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gender", default="unknown", metavar="G", help="male, female or unknown, for a gender-aware model")
    add_attribute_flag(parser, "for a model that is conditioned on NAME, such as glasses=yes")
    add("--detector", choices=DETECTORS, help="default: the detector of the model's training data, or yunet")
    add("--driver", choices=SEATS, help="which face in the image is the driver's; needed if two are of similar size")


def add_kernels_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "the op implementations of a workdir or bundle; triton needs a CUDA device (default: %(default)s)"
    parser.add_argument("--kernels", choices=KERNEL_CHOICES, default="auto", help=help_text)


def add_analysis_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sensitive", metavar="COLUMN", help="the attribute whose groups fairness compares (default: gender)")
    add("--ordinal", action="store_true", help="order the classes by their numbers; automatic for ordinal data")
    add("--classes", metavar="LOW,...,HIGH", help="the order of ordinal classes whose names hold no numbers")
    add("--positive-from", metavar="CLASS", help="add a binary view in which this class and all above are positive")
    add("--aggregate", choices=("source",), help="score one mean prediction for each recording")


def get_analysis_arguments(flags: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `AnalysisOptions`."""
    return {
        "sensitive": GENDER if flags.sensitive is None else flags.sensitive,
        "ordinal": flags.ordinal,
        "classes": flags.classes and flags.classes.split(","),
        "positive_from": flags.positive_from,
        "aggregate": flags.aggregate,
    }


def configure_runtime_for_model(name: str | None) -> None:
    """Configures JAX if the model uses it. An ONNX model starts faster without importing JAX."""
    from swin_flax.inference.loading import requires_jax

    if requires_jax(name):
        from swin_flax import runtime

        runtime.configure_runtime()


def open_model_for_command(name: str | None, kernels: str = "auto") -> "Model":
    from swin_flax.inference.loading import open_model

    configure_runtime_for_model(name)
    return open_model(name, kernels)


def warn_if_synthetic(model: "Model") -> None:
    if model.info.dataset == "synthetic":
        logger.warning("This model trained on synthetic faces. Its predictions on real faces are meaningless.")


def log_missing_condition(model: "Model", flags: argparse.Namespace) -> None:
    """Names the flag that gives a conditioned model its attribute, if `flags` has no value for it."""
    name, values = model.info.architecture.condition.attribute, model.info.architecture.condition.values
    if model.info.architecture.conditioning == "none" or name in flags.attributes:
        return
    if name != GENDER:
        logger.info("This model can use %s. Give it as in --attribute %s=%s.", name, name, values[0])
    elif parse_gender(flags.gender) == UNKNOWN:
        logger.info("This model can use the driver's gender. Give it with --gender.")


def open_predictor(flags: argparse.Namespace, batch_size: int | None = None, kernels: str = "auto") -> "Predictor":
    from swin_flax.inference.predictor import Predictor

    model = open_model_for_command(flags.model, kernels)
    warn_if_synthetic(model)
    log_missing_condition(model, flags)
    return Predictor(model, detector=flags.detector, seat=flags.driver, batch_size=batch_size)


def warn_if_no_faces(statuses: set[str], predictor: "Predictor") -> None:
    if "no_face" in statuses and "ok" not in statuses and len(predictor.info.architecture.streams) == 1:
        logger.warning("No face was found in any input. If the images are already crops, add --cropped.")
