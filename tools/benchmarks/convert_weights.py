"""`convert_weights` from launch to exit, against timm loading the same cached checkpoint and saving its backbone."""

import tempfile
from functools import partial
from pathlib import Path

from tools.benchmarks.harness import Row, build_row, run_module

REPEAT_COUNT = 3
MODELS = ("timm/mobilenetv2_100.ra_in1k", "timm/swin_tiny_patch4_window7_224.ms_in1k")


def benchmark_conversion(model: str) -> Row:
    convert = partial(run_module, "swin_flax.convert_weights", "--model", model, "--output")
    ours, peer = [], []
    with tempfile.TemporaryDirectory() as temporary_directory:
        convert(Path(temporary_directory) / "download")
        for repeat in range(REPEAT_COUNT):
            ours.append(convert(Path(temporary_directory) / f"ours{repeat}"))
            peer.append(
                run_module("tools.peers.timm_backbone", model, Path(temporary_directory) / f"peer{repeat}", peer=True)
            )
    our_seconds, peer_seconds = ([run.seconds for run in side] for side in (ours, peer))
    return build_row(
        "convert_weights",
        our_seconds,
        peer_seconds,
        "s",
        case=model,
        ours_peak_mb=ours[-1].peak_mb,
        peer_peak_mb=peer[-1].peak_mb,
    )


ROWS = {"convert_weights": lambda: [benchmark_conversion(model) for model in MODELS]}
