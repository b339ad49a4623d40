"""`predict`, `explain` and `export` with a seeded Swin-T, as whole processes, against short timm scripts."""

import csv
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from swin_flax.weights.metadata import ModelInfo
from tools.benchmarks.harness import (
    MALLOC_ENVIRONMENT,
    ProcessError,
    Row,
    build_row,
    make_cold_cache_environment,
    run_module,
)
from tools.peers.workload import Workload

TOLERANCE = 1e-3  # On a probability.


def benchmark_command(verb: str, workload: Workload) -> Row:
    """`workload.batch` is the image count. Our command runs with a cold compilation cache, then with a warm one."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        run_module(__name__, workload.to_json(), directory)
        images, environment = directory / "images", make_cold_cache_environment(directory)
        command = [
            f"swin_flax.{verb}",
            f"--model={directory / 'model'}",
            *["--cropped", str(images)] * (verb != "export"),
        ]
        outputs = ([f"--output={directory / name}"] * (verb != "predict") for name in ("cold", "warm"))
        cold, warm = (run_module(*command, *output, env=environment) for output in outputs)
        arguments = verb, workload.to_json(), directory / "weights.npz", images, directory / "peer"
        peer = run_module("tools.peers.torch_commands", *arguments, peer=True, env=MALLOC_ENVIRONMENT)
        predictions = cold
        if verb == "export":
            predictions = run_module("swin_flax.predict", "--model", directory / "cold", "--cropped", images)
    probabilities = [float(cells["probability"]) for cells in csv.DictReader(predictions.stdout.splitlines())]
    difference = float(np.abs(np.array(peer.stdout.splitlines()[-1].split(), float) - probabilities).max())
    if not difference < TOLERANCE:
        raise ProcessError(f"our probabilities differ from timm's by {difference:.2g}")
    return build_row(
        verb,
        [cold.seconds],
        [peer.seconds],
        "s",
        case=f"{workload.size[0]}x{workload.size[1]}" + f", {workload.batch} images" * (verb != "export"),
        ours_again_s=warm.seconds,
        ours_peak_mb=cold.peak_mb,
        peer_peak_mb=peer.peak_mb,
        probability_difference=difference,
    )


def write_inputs(workload: Workload, directory: Path) -> None:
    """Writes our bundle, the peer's weights and the images. A subprocess runs it, to keep JAX out of peak memory."""
    from swin_flax.weights.bundle import save_bundle
    from tools.benchmarks.flax_models import build_seeded_model

    _, architecture, weights = build_seeded_model(workload, str(directory / "weights.npz"))
    save_bundle(directory / "model", ModelInfo(architecture, ("alert", "drowsy"), "drowsy"), weights)
    (directory / "images").mkdir()
    coarse_images = np.random.default_rng(0).integers(256, size=(workload.batch, 12, 12, 3), dtype=np.uint8)
    for index, coarse in enumerate(coarse_images):
        cv2.imwrite(str(directory / "images" / f"{index:06d}.png"), cv2.resize(coarse, (160, 160)))


def _benchmark_small_and_large(verb: str, max_image_count: int) -> list[Row]:
    size = random.randint(48, 128), random.randint(48, 128)
    large = Workload(False, size, random.randint(max_image_count // 2, max_image_count))
    return [benchmark_command(verb, workload) for workload in (Workload(False, (224, 224), 1), large)]


ROWS = {
    verb: partial(_benchmark_small_and_large, verb, max_image_count)
    for verb, max_image_count in {"predict": 2000, "explain": 400, "export": 4}.items()
}

if __name__ == "__main__":
    write_inputs(Workload.from_json(sys.argv[1]), Path(sys.argv[2]))
