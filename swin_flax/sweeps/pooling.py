"""Pools the test predictions of a configuration's folds, so that every subject is evaluated once."""

import collections
import dataclasses
import re
from collections.abc import Sequence

from etils import epath

from input_pipeline.datasets.dataset import normalize_subject_id
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_atomically
from swin_flax.core.locks import lock_directory
from swin_flax.evaluation.analysis import Notice, Provenance, evaluate_predictions
from swin_flax.evaluation.outputs import METRICS_FILE, read_index, read_results, write_results
from swin_flax.evaluation.predictions import Predictions, concatenate_predictions
from swin_flax.evaluation.report import render_report
from swin_flax.sweeps.runner import CandidateResult, Run

POOLED_DIRECTORY = "pooled"
_RUNS_FILE = "runs.txt"


def write_pooled_evaluations(workdir: epath.Path, results: Sequence[CandidateResult]) -> int:
    """Writes an evaluation for each configuration and seed whose folds have all finished, and returns their count."""
    used_stems, count = set[str](), 0
    for result in results:
        stem = re.sub(r"[^\w.=+-]+", "_", result.candidate.label)[:160]
        while stem.casefold() in used_stems:
            stem += "_"
        used_stems.add(stem.casefold())
        runs_by_seed = collections.defaultdict(list)
        for run, run_result in zip(result.runs, result.results, strict=True):
            runs_by_seed[run.config.seed].append(run if run_result and run_result["test"] else None)
        for seed, runs in runs_by_seed.items():
            if len(runs) > 1 and all(runs):
                _pool_folds(workdir / POOLED_DIRECTORY / f"{stem}_seed{seed}", list(filter(None, runs)))
                count += 1
    return count


def _pool_folds(directory: epath.Path, runs: Sequence[Run]) -> None:
    runs_file, listing = directory / _RUNS_FILE, "".join(f"runs/{run.workdir.name}\n" for run in runs)
    if runs_file.exists() and runs_file.read_text() == listing and read_index(directory / METRICS_FILE):
        return
    runs_file.unlink(missing_ok=True)
    folds, provenances = zip(*map(_read_fold, runs), strict=True)
    provenance = dataclasses.replace(_merge_provenances(folds, provenances), model=directory.name)
    evaluation = evaluate_predictions(concatenate_predictions(folds), provenance)
    with lock_directory(directory, wait=True):
        write_results(directory, evaluation, render_report(evaluation))
        write_atomically(runs_file, listing)


def _read_fold(run: Run) -> tuple[Predictions, Provenance]:
    try:
        return read_results(run.workdir / "eval")
    except UserError as error:
        raise run.make_damage_error(error) from error


def _merge_provenances(folds: Sequence[Predictions], provenances: Sequence[Provenance]) -> Provenance:
    text = "Each subject is scored by its own fold's model. The intervals exclude the variance between those models."
    notices = [notice for provenance in provenances for notice in provenance.notices]
    notices.append(Notice("pooled_folds", "note", f"{len(folds)} folds are pooled", text))
    subjects = [set(map(normalize_subject_id, fold.columns["subject"].values)) - {""} for fold in folds]
    if sum(map(len, subjects)) > len(set().union(*subjects)):
        text = "The folds come from different splits. Create them all with one `prepare --folds K`."
        notices.append(Notice("repeated_subjects", "warning", "Some subjects are tested in several folds", text))
    frame_count = sum(len(fold) / (item.face_coverage or 1) for fold, item in zip(folds, provenances, strict=True))
    return dataclasses.replace(
        provenances[0],
        face_coverage=provenances[0].face_coverage and sum(map(len, folds)) / frame_count,
        leaked_subjects=sorted({subject for item in provenances for subject in item.leaked_subjects or ()}),
        notices=tuple(dict.fromkeys(notices)),
    )
