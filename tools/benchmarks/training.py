"""`train` and `sweep` on MRL, as whole processes with an empty compilation cache, against a PyTorch script."""

import dataclasses
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from input_pipeline.augmentation import AUGMENTATION_STRENGTHS
from input_pipeline.shards import Shards
from swin_flax.config.experiments import load_experiment
from swin_flax.config.settings import flatten_config
from swin_flax.core.table_writing import write_table
from swin_flax.weights.metadata import LOG_FILE
from tools.benchmarks.harness import (
    MALLOC_ENVIRONMENT,
    ROOT,
    ProcessError,
    ProcessResult,
    Row,
    build_row,
    get_test_data_path,
    make_cold_cache_environment,
    run_module,
)

MRL_ENV_VAR = "SWIN_FLAX_MRL"
RECIPE = "mrl_swin_short"
TARGET_ACCURACY = 0.96
EVALUATION_IMAGE_COUNT = 2000
EVALUATION_INTERVAL = 25  # Steps.
PEER_TIMEOUT_FACTOR = 7  # The peer stops, short of the target, after this many times our time.

Settings = dict[str, Any]


@contextmanager
def prepare_eye_images(source: Path, evaluation_split: str, image_count: int) -> Iterator[Path]:
    """Yields a directory with the peer's images and our shards. Validation is a sample of `evaluation_split`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, manifest_rows = Path(temporary_directory), []
        run_module("swin_flax.prepare", "--dataset=mrl", f"--source={source}", f"--output={directory / 'mrl'}")
        mrl = Shards(directory / "mrl")
        held_out = mrl.records(evaluation_split)
        sample = random.Random(0).sample(range(len(held_out)), min(image_count, len(held_out)))
        for split, records in {"train": mrl.records("train"), "validation": [held_out[i] for i in sample]}.items():
            for index, record in enumerate(records):
                name = f"{split}/{record.label}/{record.subject}_{index}.png"
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(record.crops["eye"])
                manifest_rows.append((name, mrl.class_names[record.label], record.subject, split))
        write_table(directory / "manifest.csv", ("path", "label", "subject", "split"), manifest_rows)
        flags = "--dataset=manifest", "--cropped=eye", "--test-share=0"
        run_module(
            "swin_flax.prepare", *flags, f"--source={directory / 'manifest.csv'}", f"--output={directory / 'shards'}"
        )
        # Neither side is timed while it downloads.
        run_module(
            "swin_flax.convert_weights",
            "--model=timm/swin_tiny_patch4_window7_224.ms_in1k",
            "--output",
            directory / "w",
        )
        yield directory


def _build_train_flags(directory: Path, name: str, settings: Settings) -> list[str]:
    overrides = (f"--config.{key}={value}" for key, value in (settings | {"data.dir": directory / "shards"}).items())
    return [f"--config={RECIPE}", f"--workdir={directory / name}", *overrides]


def _run_peer(directory: Path, config: str, runs: list[Settings], *flags: str) -> tuple[ProcessResult, list[Settings]]:
    configs = [flatten_config(load_experiment(config).build_config(settings)) for settings in runs]
    recipes = [
        json.dumps(values | {"strength": dataclasses.asdict(AUGMENTATION_STRENGTHS[values["data.augmentation"]])})
        for values in configs
    ]
    process = run_module("tools.peers.torch_train", directory, *recipes, *flags, peer=True, env=MALLOC_ENVIRONMENT)
    return process, [json.loads(line) for line in process.stdout.splitlines()]


def _build_short_epoch_settings() -> Settings:
    """Splits the recipe's run into short epochs, and keeps its schedule."""
    config = load_experiment(RECIPE).build_config()
    epoch_ratio = config.train.steps_per_epoch / EVALUATION_INTERVAL
    return {
        "train.steps_per_epoch": EVALUATION_INTERVAL,
        "train.epochs": round(config.train.epochs * epoch_ratio),
        "optimizer.warmup_epochs": config.optimizer.warmup_epochs * epoch_ratio,
        "train.patience": 0,
    }


def _time_training_to_target(directory: Path) -> Settings:
    """Adds the time to the first step and the time of the steps, which the run logs."""
    command = [
        sys.executable,
        "-m",
        "swin_flax.train",
        *_build_train_flags(directory, "run", _build_short_epoch_settings()),
    ]
    start, first_step, lines, log = time.perf_counter(), 0.0, [], []
    environment = os.environ | make_cold_cache_environment(directory)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT, env=environment) as process:
        for line in process.stderr or ():
            lines.append(line)
            if line.startswith("Training from step"):
                first_step = time.perf_counter() - start
            elif line.startswith("Epoch "):
                log = [json.loads(entry) for entry in (directory / "run" / LOG_FILE).read_text().splitlines()]
                if log[-1]["validation/accuracy"] >= TARGET_ACCURACY:
                    process.kill()
                    break
        else:
            raise ProcessError(f"{RECIPE} did not reach {TARGET_ACCURACY:.0%}:\n{''.join(lines)[-2000:]}")
    examples = EVALUATION_INTERVAL * load_experiment(RECIPE).build_config().data.batch_size
    step_seconds = sum(examples / entry["examples_per_second"] for entry in log if "examples_per_second" in entry)
    return {
        "seconds": first_step + step_seconds,
        "with_scoring_s": time.perf_counter() - start,
        "steps": log[-1]["step"],
        "accuracy": log[-1]["validation/accuracy"],
    }


def benchmark_time_to_accuracy() -> list[Row]:
    """Both times exclude evaluation, whose cost depends on its interval."""
    mrl_path = os.environ.get(MRL_ENV_VAR)
    # The sample's test split overweights the hardest subjects, and paper 2's recipe might never pass on it.
    source, split = (Path(mrl_path), "test") if mrl_path else (get_test_data_path("mrl_sample.zip"), "validation")
    recipes: dict[str, tuple[str, Settings]] = {
        "paper 2's recipe": ("paper2:mrl_swin", {"train.steps_per_epoch": EVALUATION_INTERVAL, "train.epochs": 1000}),
        "our recipe": (RECIPE, _build_short_epoch_settings()),
    }
    rows = []
    with prepare_eye_images(source, split, EVALUATION_IMAGE_COUNT) as directory:
        ours = _time_training_to_target(directory)
        limits = f"--target={TARGET_ACCURACY}", f"--timeout={PEER_TIMEOUT_FACTOR * ours['seconds']}"
        for recipe, (config, settings) in recipes.items():
            process, (peer,) = _run_peer(directory, config, [settings], *limits)
            extras = {f"ours_{key}": ours[key] for key in ("steps", "accuracy", "with_scoring_s")}
            extras |= {"peer_steps": peer["steps"], "peer_accuracy": peer["accuracy"]}
            if peer["accuracy"] is None:
                extras["note"] = "the peer was stopped short of the target, so the speedup is a lower bound"
            dataset = "MRL" if mrl_path else "the MRL sample"
            case = f"{TARGET_ACCURACY:.0%} on {split} subjects of {dataset}, PyTorch with {recipe}"
            seconds = process.seconds - peer["scoring_s"]
            rows.append(build_row("time_to_accuracy", [ours["seconds"]], [seconds], "s", case=case, **extras))
    return rows


def _benchmark_fixed_steps(verb: str, step_count: int, learning_rates: tuple[float, ...]) -> Row:
    settings: Settings = {"train.steps_per_epoch": step_count, "train.epochs": 1}
    grid = ["--grid", "optimizer.learning_rate", *learning_rates] if learning_rates else []
    with prepare_eye_images(get_test_data_path("mrl_sample.zip"), "validation", 256) as directory:
        environment = make_cold_cache_environment(directory)
        ours, warm = (
            run_module(f"swin_flax.{verb}", *_build_train_flags(directory, name, settings), *grid, env=environment)
            for name in ("run", "again")
        )
        results = [json.loads(file.read_bytes()) for file in (directory / "run").rglob("result.json")]
        runs = [settings | {"optimizer.learning_rate": rate} for rate in learning_rates] or [settings]
        peer, peer_results = _run_peer(directory, RECIPE, runs)
    return build_row(
        verb,
        [ours.seconds],
        [peer.seconds],
        "s",
        case=f"{len(runs)} x {step_count} steps of {RECIPE}",
        ours_again_s=warm.seconds,
        ours_accuracy=max(result["validation"]["accuracy"] for result in results),
        peer_accuracy=max(result["accuracy"] for result in peer_results),
        ours_peak_mb=ours.peak_mb,
        peer_peak_mb=peer.peak_mb,
    )


ROWS = {
    "time_to_accuracy": benchmark_time_to_accuracy,
    "train": lambda: [_benchmark_fixed_steps("train", step_count, ()) for step_count in (10, random.randint(100, 200))],
    "sweep": lambda: [_benchmark_fixed_steps("sweep", random.randint(20, 40), (1e-4, 2e-4, 4e-4))],
}
