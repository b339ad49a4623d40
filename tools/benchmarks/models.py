"""Training steps and inference against timm. Each side, and each setting of the peer, runs in a process of its own."""

import dataclasses
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks.harness import (
    EAGER_PEER_ENV_VAR,
    MALLOC_ENVIRONMENT,
    ProcessError,
    Row,
    build_row,
    build_unmeasured_row,
    get_peer_python,
    run_module,
)
from tools.peers.workload import Workload

Result = dict[str, Any]

# The largest difference between the two sides' logits that rounding explains.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


def get_peer_settings(workload: Workload) -> dict[str, tuple[list[str], dict[str, str]]]:
    """Each setting's flags and environment. All use fused AdamW."""
    if workload.device == "cuda":
        return {
            "eager, SDPA": (["--sdpa"], {}),
            "compiled, CUDA graph": (["--compile=default", "--cuda-graph"], {}),
            "compiled, SDPA, CUDA graph": (["--sdpa", "--compile=default", "--cuda-graph"], {}),
        }
    return {
        "eager": ([], {}),
        "eager, SDPA, our allocator setting": (["--sdpa"], MALLOC_ENVIRONMENT),
        "compiled, SDPA, our allocator setting": (["--sdpa", "--compile=default"], MALLOC_ENVIRONMENT),
    }


@cache  # The int8 rows compare with the same measurements.
def measure_with_peers(workload: Workload) -> tuple[Result, dict[str, Result]]:
    """Our measurements, and those of each peer setting. It fails unless all of them computed the same logits."""
    get_peer_python()
    with tempfile.TemporaryDirectory() as directory:
        arguments = workload.to_json(), Path(directory) / "weights.npz"
        ours = _run_measurement("tools.benchmarks.flax_models", *arguments, env=MALLOC_ENVIRONMENT)
        if workload.kernels == "triton":
            reference = dataclasses.replace(workload, kernels="reference").to_json(), arguments[1]
            ours["reference"] = _run_measurement("tools.benchmarks.flax_models", *reference)
        peers = {
            setting: _run_measurement("tools.peers.timm_models", *arguments, *flags, peer=True, env=env)
            for setting, (flags, env) in get_peer_settings(workload).items()
            if setting.startswith("eager") or EAGER_PEER_ENV_VAR not in os.environ
        }
    for setting, peer in peers.items():
        # A constant added to an example's logits changes no probability.
        difference = np.subtract(ours["logits"], peer["logits"])
        peer["difference"] = float(np.abs(difference - difference.mean(axis=-1, keepdims=True)).max())
        if not peer["difference"] < TOLERANCE[workload.dtype]:
            raise ProcessError(f"our logits differ from timm's ({setting}) by {peer['difference']:.2g}")
    return ours, peers


def compare_with_peers(name: str, workload: Workload) -> Row:
    if workload.device == "cuda" and not shutil.which("nvidia-smi"):
        return build_unmeasured_row(name, "there is no NVIDIA GPU", case=str(workload))
    print(f"  {workload}", file=sys.stderr)
    ours, peers = measure_with_peers(workload)
    medians = {setting: statistics.median(peer["ms_per_image"]) for setting, peer in peers.items()}
    fastest = min(medians, key=medians.__getitem__)
    sides = {"ours": ours, "peer": peers[fastest]}
    keys = [key for key in ("peak_mb", "first_call_s", "matrix_gflops") if key in ours]
    extras = {f"{side}_{key}": result[key] for key in keys for side, result in sides.items()}
    for side, result in sides.items() if workload.device == "cpu" else ():
        machine_rate = max(extras["ours_matrix_gflops"], extras["peer_matrix_gflops"])
        extras[f"{side}_share_of_matrix_rate"] = ours["gflop"] / statistics.median(result["seconds"]) / machine_rate
    if "reference" in ours:
        extras["ours_with_reference_kernels"] = statistics.median(ours["reference"]["ms_per_image"])
    return build_row(
        name,
        ours["ms_per_image"],
        peers[fastest]["ms_per_image"],
        "ms/image",
        case=str(workload),
        peer_setting=fastest,
        peer_settings={setting: round(median, 4) for setting, median in medians.items()},
        peer_peak_mb_by_setting={setting: round(peer["peak_mb"]) for setting, peer in peers.items()},
        logit_difference=peers[fastest]["difference"],
        **extras,
    )


def _run_measurement(module: str, *arguments: object, **options: Any) -> Result:
    process = run_module(module, *arguments, **options)
    result = {"peak_mb": process.peak_mb} | json.loads(process.stdout.splitlines()[-1])
    return result | {"ms_per_image": [1000 * seconds / len(result["logits"][0]) for seconds in result["seconds"]]}


def _make_measurement(name: str, *workloads: Workload) -> Callable[[], list[Row]]:
    return lambda: [compare_with_peers(name, workload) for workload in workloads]


def _measure_random_inference() -> list[Row]:
    size = random.randint(32, 256), random.randint(32, 256)
    return [compare_with_peers("cpu_infer", Workload(False, size, random.randint(1, 16)))]


_make_gpu_workload = partial(
    Workload, size=(224, 224), three_streams=True, device="cuda", dtype="bfloat16", seconds=1, kernels="triton"
)
ROWS = {
    "cpu_train_224": _make_measurement("cpu_train_224", Workload(True, (224, 224), 8)),
    "cpu_train_64": _make_measurement("cpu_train_64", Workload(True, (64, 64), 32)),
    **{
        f"cpu_infer_{side}": _make_measurement(
            "cpu_infer", *(Workload(False, (side, side), batch, seconds=2) for batch in (1, 32))
        )
        for side in (96, 128, 224)
    },
    "cpu_infer_random": _measure_random_inference,
    **{
        f"{name}_{batch}": _make_measurement(name, _make_gpu_workload(training=name == "gpu_train", batch=batch))
        for name, batch in [("gpu_train", 32), ("gpu_train", 256), ("gpu_infer", 1), ("gpu_infer", 256)]
    },
}
