"""Cross-validates temporal models on UTA-RLDD's blink sequences, by recording, over the five official folds.

Each fold selects its configuration on data from which its test subjects are removed. The selected configuration, and
the best `mean` control, then train with each seed and are scored once. Run the same command again to continue.
"""

import argparse
import json
import statistics
import zipfile
from collections.abc import Mapping
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.csv

from swin_flax import cli, runtime
from swin_flax.config.experiments import load_experiment
from swin_flax.evaluation.aggregation import aggregate_predictions
from swin_flax.evaluation.analysis import Provenance, evaluate_predictions
from swin_flax.evaluation.comparison import write_comparison
from swin_flax.evaluation.model_evaluation import evaluate_model
from swin_flax.evaluation.outputs import read_results, write_results
from swin_flax.evaluation.predictions import concatenate_predictions
from swin_flax.prepare import prepare_dataset
from swin_flax.training.job import run_training
from swin_flax.training.steps import StepFunctionCache

CONFIG = "uta_rldd_blinks"
CLASSES = "alert,low_vigilance,drowsy"
FOLDS = range(5)
SEEDS = range(3)
SIDES = ("temporal", "mean")


def prepare_folds(source: Path, directory: Path) -> None:
    """Writes `folds/foldK`, and `selection/foldK`, which has no row of that fold's test subjects."""
    prepare_dataset("features", source, output=directory / "folds", folds=len(FOLDS), ordinal=True, classes=CLASSES)
    with zipfile.ZipFile(source) as archive, archive.open("blinks.csv") as file:
        table = pyarrow.csv.read_csv(file, pyarrow.csv.ReadOptions(use_threads=False))
    for fold in FOLDS:
        path = directory / f"without_fold{fold}.csv"
        pyarrow.csv.write_csv(table.filter(pc.field("fold") != fold + 1), path)
        output = directory / f"selection/fold{fold}"
        prepare_dataset("features", path, output=output, test_share=0, ordinal=True, classes=CLASSES)


def train_row(workdir: Path, stage: str, row: str, fold: int, seed: int, cache: StepFunctionCache) -> Path:
    """Trains one row of CONFIG on `data/STAGE/foldK`, unless it has finished. Returns its workdir."""
    overrides = {"seed": seed, "data.dir": str(workdir / f"data/{stage}/fold{fold}")}
    directory = workdir / f"runs/{stage}/{row}_fold{fold}_seed{seed}"
    run_training(load_experiment(f"{CONFIG}:{row}").build_config(overrides), directory, cache)
    return directory


def select_rows(workdir: Path, cache: StepFunctionCache) -> dict[str, list[str]]:
    """Returns each side's row for each fold: the one with the lowest Brier score on validation recordings."""
    losses = {}
    for row in (rows := load_experiment(CONFIG).rows):
        for fold in FOLDS:
            run, data = train_row(workdir, "selection", row, fold, 0, cache), workdir / f"data/selection/fold{fold}"
            losses[row, fold] = evaluate_model(run, data, split="validation", aggregate="source")["brier"]
    candidates = {side: [row for row in rows if row.startswith("mean") == (side == "mean")] for side in SIDES}
    return {side: [min((losses[row, k], row) for row in candidates[side])[1] for k in FOLDS] for side in SIDES}


def score_rows(workdir: Path, selected: Mapping[str, list[str]], cache: StepFunctionCache) -> None:
    jobs = sorted((selected[side][fold], fold, seed) for side in SIDES for fold in FOLDS for seed in SEEDS)
    runs = {job: train_row(workdir, "folds", *job, cache) for job in jobs}  # Sorted by row, to reuse its programs.
    for side in SIDES:
        print(f"{side}: {', '.join(selected[side])}")
        accuracies = []
        for seed in SEEDS:
            folds = [read_results(runs[selected[side][fold], fold, seed] / "eval")[0] for fold in FOLDS]
            predictions = aggregate_predictions(concatenate_predictions(folds), "source")
            evaluation = evaluate_predictions(predictions, Provenance(side, "features", "test"))
            (output := workdir / f"{side}_seed{seed}").mkdir(exist_ok=True)
            write_results(output, evaluation, None)
            low, high = evaluation.overall.estimates["accuracy"].interval or (0, 1)
            print(
                f"  seed {seed}: {predictions.accuracy:.1%} of {len(predictions)} recordings ({low:.1%} to {high:.1%})"
            )
            accuracies.append(predictions.accuracy)
        print(f"  mean of the seeds: {statistics.fmean(accuracies):.1%}")
    candidate, baseline = ([str(workdir / f"{side}_seed{seed}") for seed in SEEDS] for side in SIDES)
    print(write_comparison(baseline, candidate, workdir / "comparison"))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.uta_rldd", description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="a zip file with blinks.csv")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--select-only", action="store_true", help="stop before any test fold is read")
    flags = parser.parse_args(argv)
    runtime.configure_runtime()
    prepare_folds(flags.source, flags.workdir / "data")
    selected = select_rows(flags.workdir, cache := StepFunctionCache())
    if flags.select_only:
        print(json.dumps(selected))
    else:
        score_rows(flags.workdir, selected, cache)


if __name__ == "__main__":
    cli.run_command(main)
