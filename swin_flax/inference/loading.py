"""Opens a model with the runtime that its format needs, and imports no other."""

import zipfile

from etils import epath

from swin_flax.core.errors import UserError
from swin_flax.inference.model import PACKAGED_ONNX, Model
from swin_flax.weights.metadata import find_bundle, has_bundle


def open_model(model: epath.PathLike | None, kernels: str = "auto") -> Model:
    """Opens a trained model.

    Args:
        model: A workdir, a bundle, an exported file, or None for the packaged eye model.
        kernels: The op implementations of a workdir or bundle: "auto", "reference" or "triton".

    Raises:
        UserError: The model is missing or damaged, or it cannot run with `kernels`.
    """
    path = epath.Path(PACKAGED_ONNX if model is None else model)
    if path.is_dir() or not path.exists():
        bundle = find_bundle(path)
        from swin_flax.inference.jax_model import JaxModel

        return JaxModel(bundle, kernels=kernels)
    if kernels not in ("auto", "reference"):
        raise UserError(
            f"kernels={kernels!r} cannot run {path}, which is an exported model with fixed operations. "
            "Use kernels 'auto' or 'reference', or give the workdir or bundle that it was exported from."
        )
    if _is_stablehlo(path):
        from swin_flax.inference.stablehlo_model import StableHloModel

        return StableHloModel(path.read_bytes(), str(path))
    from swin_flax.inference.onnx_model import OnnxModel

    return OnnxModel(path.read_bytes(), str(path))


def requires_jax(model: epath.PathLike | None) -> bool:
    """Returns whether `model` is a workdir, a bundle or a StableHLO export."""
    if model is None or not (path := epath.Path(model)).exists():
        return False
    return has_bundle(path) if path.is_dir() else _is_stablehlo(path)


def _is_stablehlo(path: epath.Path) -> bool:
    with path.open("rb") as file:
        return zipfile.is_zipfile(file)
