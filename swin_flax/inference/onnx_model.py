"""An exported model, run with ONNX Runtime. Nothing here imports JAX."""

import numpy as np
import onnxruntime
from jaxtyping import Float, Int32

from swin_flax.core.errors import UserError
from swin_flax.inference.model import Images
from swin_flax.weights.checksums import verify_export
from swin_flax.weights.metadata import parse_info

INFO_KEY = "swin_flax"
# Below this, waking other threads costs more than they save, and they would spin on the cores that decode video.
_MAX_SINGLE_THREAD_BYTES = 4 * 2**20


class OnnxModel:
    def __init__(self, content: bytes, name: str) -> None:
        verify_export(content, name)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors arrive as exceptions.
        options.intra_op_num_threads = 1 if len(content) < _MAX_SINGLE_THREAD_BYTES else 0
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=0)
            metadata = self._session.get_modelmeta().custom_metadata_map[INFO_KEY]
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise UserError(
                f"{name} is damaged, or `swin-flax export` did not write it. "
                "Name a workdir, a bundle directory or an exported model."
            ) from error
        self.info = parse_info(metadata, name)
        self._input_names = [node.name for node in self._session.get_inputs()]

    def predict_probabilities(
        self, images: Images, condition: Int32[np.ndarray, " batch"]
    ) -> Float[np.ndarray, "batch classes"]:
        return self._session.run(None, {name: images.get(name, condition) for name in self._input_names})[0]
