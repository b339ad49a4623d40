"""`train` on real shards, through the Triton kernels."""

import csv
import io
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import swin_flax
from swin_flax import prepare, train

SETTINGS = {
    "model.image_size": "20",
    "model.sizes.eyes": "8,24",
    "model.conditioning": "none",
    "model.drop_path": 0.3,
    "data.augmentation": "light",
    "data.batch_size": 4,
    "data.workers": 0,
    "optimizer.schedule": "constant",
    "compute.dtype": "float32",
    "train.steps_per_epoch": 2,
    "train.epochs": 1,
    "train.log_steps": 1,
    "train.report": False,
}


@pytest.fixture(scope="session")
def make_flags(create_once, test_data_directory):
    def prepare_shards(directory):
        """Six frames of each class for training, and two for validation."""
        with zipfile.ZipFile(test_data_directory / "yawn_frames.zip") as archive:
            rows = list(csv.DictReader(io.StringIO(archive.read("yawn_frames/manifest.csv").decode())))
            lines = ["path,label,split"]
            for label in ("yawn", "no_yawn"):
                for index, row in enumerate([row for row in rows if row["label"] == label][:160:20]):
                    archive.extract(f"yawn_frames/{row['path']}", directory)
                    lines.append(f"{row['path']},{label},{'train' if index < 6 else 'validation'}")
        (manifest := directory / "yawn_frames/manifest.csv").write_text("\n".join(lines))
        prepare.main(
            ["--dataset=manifest", f"--source={manifest}", f"--output={directory / 'shards'}", "--test-share=0"]
        )

    shards = create_once("yawn_shards", prepare_shards) / "shards"

    def build_flags(workdir, settings):
        merged = SETTINGS | {"data.dir": shards} | settings
        return ["--config=quickstart", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in merged.items())]

    return build_flags


def read_curves(workdir):
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return [
        row[name] for row in rows for name in ("train/loss", "train/gradient_norm", "validation/loss") if name in row
    ]


@pytest.fixture(scope="session")
def reference_run(create_once, make_flags):
    settings = {"compute.kernels": "reference", "train.epochs": 2}
    return create_once("reference_kernels_run", lambda workdir: train.main(make_flags(workdir, settings)))


def test_triton_run_matches_reference_and_resumes_under_it(make_flags, reference_run, tmp_path):
    train.main(make_flags(tmp_path, {"compute.kernels": "triton"}))
    np.testing.assert_allclose(read_curves(tmp_path), read_curves(reference_run)[:5], rtol=1e-4)
    assert read_curves(tmp_path) != read_curves(reference_run)[:5], "Equal bits mean that no kernel ran."
    train.main(make_flags(tmp_path, {"compute.kernels": "reference", "train.epochs": 2}))
    np.testing.assert_allclose(read_curves(tmp_path), read_curves(reference_run), rtol=1e-3)


def test_load_uses_selected_kernels(reference_run, half_dtype):
    rng = np.random.default_rng(0)
    models = [swin_flax.load(reference_run, kernels=name).model for name in ("triton", "reference")]
    sizes = models[0].info.architecture.streams
    images = {stream: rng.integers(0, 256, (2, *size, 3), np.uint8) for stream, size in sizes.items()}
    actual, expected = (model.predict_probabilities(images, np.zeros(2, np.int32)) for model in models)
    assert [model.ops.name for model in models] == ["Triton", "reference"]
    np.testing.assert_allclose(actual, expected, atol=0.02 if half_dtype == "bfloat16" else 1e-5)


@pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="the simulated devices need the interpreter")
@pytest.mark.parametrize(
    ("layout", "settings"),
    [("data", {"model.freeze": 1}), ("fsdp", {"compute.remat": True, "compute.accumulate": 2})],
)
def test_sharded_triton_run_matches_one_device(layout, settings, make_flags, reference_run, tmp_path):
    settings = settings | {"model.streams": "face,mouth", "model.init_from": reference_run}
    train.main(make_flags(tmp_path / "expected", settings))
    flags = make_flags(tmp_path / "actual", settings | {"compute.kernels": "triton", "compute.layout": layout})
    command = [sys.executable, "-m", "swin_flax.train", *flags]
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, check=True)
    np.testing.assert_allclose(read_curves(tmp_path / "actual"), read_curves(tmp_path / "expected"), rtol=1e-3)
