"""Swin-T as `export --int8` writes it, against timm's fastest setting, one image at a time."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tools.benchmarks.harness import Row, build_row, run_module
from tools.benchmarks.models import measure_with_peers
from tools.peers.workload import Workload, time_calls


def benchmark_int8(workload: Workload) -> Row:
    _, peers = measure_with_peers(workload)
    fastest = min(peers, key=lambda setting: np.median(peers[setting]["ms_per_image"]))
    ours = json.loads(run_module(__name__, workload.to_json()).stdout.splitlines()[-1])
    return build_row(
        "cpu_infer",
        ours["int8"],
        peers[fastest]["ms_per_image"],
        "ms/image",
        case=f"{workload}, ONNX int8",
        peer_setting=fastest,
        onnx_float32=float(np.median(ours["float32"])),
        int8_probability_difference=ours["difference"],
    )


def main(workload: Workload) -> None:
    """Uses the peer's weights and image. `export` itself verifies the accuracy after quantization."""
    from swin_flax.exporting.onnx_graph import convert_to_onnx
    from swin_flax.exporting.quantization import quantize_model
    from swin_flax.inference.onnx_model import OnnxModel
    from swin_flax.weights.metadata import ModelInfo
    from swin_flax.weights.tensors import load_state_dict
    from tools.benchmarks.flax_models import build_seeded_model

    with tempfile.TemporaryDirectory() as directory:
        classifier, architecture, weights = build_seeded_model(workload, str(Path(directory) / "weights.npz"))
    load_state_dict(classifier, weights)
    graph = convert_to_onnx(classifier, ModelInfo(architecture, ("alert", "drowsy"), "drowsy"))
    images, gender, _ = workload.make_inputs()

    def time_model(content: bytes) -> tuple[np.ndarray, list[float]]:
        model = OnnxModel(content, "the export")
        probabilities = model.predict_probabilities(images, gender)
        seconds = time_calls(lambda: model.predict_probabilities(images, gender), workload.seconds)
        return probabilities, [1000 * duration / workload.batch for duration in seconds]

    (expected, float32), (actual, int8) = (
        time_model(g.SerializeToString()) for g in (graph, quantize_model(graph, [images]))
    )
    print(json.dumps({"float32": float32, "int8": int8, "difference": float(np.abs(expected - actual).max())}))


ROWS = {"cpu_infer_int8": lambda: [benchmark_int8(Workload(False, (side, side), 1, seconds=2)) for side in (96, 224)]}

if __name__ == "__main__":
    main(Workload.from_json(sys.argv[1]))
