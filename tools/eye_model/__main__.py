"""Trains an eye model that is fit for the monitor, on real eyes mixed with synthetic ones.

With --data it fine-tunes the packaged model on your shards. Otherwise it rebuilds the packaged model from MRL. Run the
same command again to continue after an interruption.
"""

import argparse
import shutil
from pathlib import Path

from input_pipeline.shards import Shards
from swin_flax import cli, evaluate, export, prepare, train
from swin_flax.config.experiments import split_overrides
from swin_flax.inference.loading import open_model
from swin_flax.inference.model import PACKAGED_BUNDLE, PACKAGED_ONNX
from swin_flax.realtime.perception.eye_model_check import validate_eye_model
from tools.eye_model.mixture import write_mixture

SYNTHETIC_EYE_COUNT = 60_000
MIN_SYNTHETIC_EYE_COUNT = 4_000  # Fine-tuning uses one for each real training example, within these bounds.
FINE_TUNING_SETTINGS = {"train.epochs": 1, "train.steps_per_epoch": 1000, "optimizer.learning_rate": 3e-4}
REBUILD_STAGES: dict[str, dict[str, float]] = {
    "run": {},
    # Six subjects make up over half of MRL, and its hardest closed eyes belong to other subjects.
    "run_balanced": {
        "data.most_per_subject": 200,
        "train.epochs": 1,
        "train.steps_per_epoch": 10_000,
        "optimizer.learning_rate": 2e-3,
    },
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.eye_model", description=__doc__, epilog="--config.KEY=VALUE goes to train."
    )
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--data", metavar="SHARDS", help="prepared data with the classes open and closed")
    inputs.add_argument("--source", help="MRL's directory or zip, for a rebuild (default: download it)")
    parser.add_argument("--workdir", type=Path, default=Path("runs/eye_state"), help="for data, the run and scores")
    parser.add_argument("--output", type=Path, help="copy the model here (default for a rebuild: into the package)")
    overrides, argv = split_overrides(argv)
    args = parser.parse_args(argv)

    real_data = args.data or args.workdir / "mrl"
    if not args.data:
        prepare.main(["--dataset=mrl", f"--output={real_data}", *([f"--source={args.source}"] if args.source else [])])
    shards = Shards(real_data)
    synthetic_count, stages, init_from = SYNTHETIC_EYE_COUNT, REBUILD_STAGES, ""
    if args.data:
        synthetic_count = min(max(len(shards.records("train")), MIN_SYNTHETIC_EYE_COUNT), SYNTHETIC_EYE_COUNT)
        stages, init_from = {"run": FINE_TUNING_SETTINGS}, str(PACKAGED_BUNDLE)
    # The fingerprint keeps other data from reusing this archive.
    archive, mixture = args.workdir / f"mixture-{shards.fingerprint}.zip", args.workdir / "mixture"
    if not archive.exists():
        write_mixture(shards, synthetic_count, archive)
    prepare.main(["--dataset=manifest", f"--source={archive}", "--cropped=eye", f"--output={mixture}"])
    for name, settings in stages.items():
        run_directory = args.workdir / name
        merged = {"data.dir": mixture, "model.init_from": init_from, **settings, **overrides}
        flags = [f"--config.{key}={value}" for key, value in merged.items()]
        train.main(["--config=eye_state", f"--workdir={run_directory}", *flags])
        init_from = str(run_directory)
    exported = run_directory / PACKAGED_ONNX.name
    export.main([f"--model={run_directory}", f"--output={exported}", "--int8", f"--data={mixture}", "--overwrite"])
    if len(shards.records("test")):
        for name, model in {"float32": run_directory, "int8": exported}.items():
            evaluate.main([f"--model={model}", f"--data={real_data}", f"--output={args.workdir / name}"])
    if output := args.output or (None if args.data else PACKAGED_BUNDLE):
        if output == PACKAGED_BUNDLE:  # The monitor runs the packaged model without this check.
            validate_eye_model(open_model(exported))
        shutil.copytree(run_directory / "model", output, dirs_exist_ok=True)
        exported = Path(shutil.copy(exported, output))
    print(f"Run it with `swin-flax monitor VIDEO --model {exported}`.")


if __name__ == "__main__":
    cli.run_command(main)
