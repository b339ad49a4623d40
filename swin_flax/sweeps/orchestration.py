"""A whole sweep: this job's runs, Algorithm 1's refinement, and the results table."""

import logging
from collections.abc import Iterable, Sequence

from swin_flax.core.errors import UserError
from swin_flax.core.locks import OutputLockedError, lock_directory
from swin_flax.sweeps.candidates import Candidate, SearchSpace, generate_neighbors
from swin_flax.sweeps.report import write_sweep_report
from swin_flax.sweeps.runner import CandidateResult, Runner

_REFINEMENT_MESSAGE = "Another job is refining the best configuration, and will write the table."

logger = logging.getLogger(__name__)


def run_sweep(
    runner: Runner, candidates: Sequence[Candidate], space: SearchSpace, min_gain: float, job_index: int, job_count: int
) -> str:
    """Trains this job's runs, and returns the Markdown table of the runs that any job has finished.

    Args:
        runner: Plans and trains the runs.
        candidates: The configurations to train.
        space: The settings over which the best candidate is refined. Empty for no refinement.
        min_gain: The validation accuracy that a refinement step must add.
        job_index: This job's index in its array. It trains the runs `[job_index::job_count]`.
        job_count: The number of jobs in the array.
    """
    runs = list({run.workdir: run for candidate in candidates for run in runner.plan_runs(candidate)}.values())
    job_runs = runs[job_index::job_count]
    logger.info("%d runs, %d of them for this job.", len(runs), len(job_runs))
    for run in job_runs:
        runner.execute_run(run)
    candidates, refined = list(candidates), None
    # The refinement depends on every other run, so the last job to finish performs it.
    if is_refining_job := space and all(run.has_ended() for run in runs):
        try:
            with lock_directory(runner.workdir / "refinement"):
                refined = _refine_best(runner, candidates, space, min_gain)
        except OutputLockedError:
            return _REFINEMENT_MESSAGE
    # Reading under the lock ensures that the last table written includes every finished run.
    with lock_directory(runner.workdir, wait=True):
        if space and not is_refining_job and all(run.has_ended() for run in runs):
            return _REFINEMENT_MESSAGE
        results = list(map(runner.read_results, candidates))
        markdown = write_sweep_report(runner.workdir, results, refined or _select_best(results))
    if job_runs and all(run.read_failure() for run in job_runs):
        raise UserError(f"Every run failed. The first: {job_runs[0].read_failure()} Fix that, then add --retry-failed.")
    return markdown


def _select_best(results: Iterable[CandidateResult]) -> CandidateResult | None:
    """Selects by validation accuracy, then validation loss, among the candidates whose runs have all finished."""
    return max(
        (result for result in results if all(result.results)),
        key=lambda result: (result.average_validation("accuracy"), -result.average_validation("loss")),
        default=None,
    )


def _refine_best(
    runner: Runner, candidates: list[Candidate], space: SearchSpace, min_gain: float
) -> CandidateResult | None:
    """Runs one pass of coordinate ascent on validation accuracy, and appends the new neighbors to `candidates`."""
    best = _select_best(map(runner.read_results, candidates))
    if best is None:
        return None
    for key, values in space.items():
        for neighbor in list(generate_neighbors(best.candidate, key, values)):
            if neighbor.identity not in {candidate.identity for candidate in candidates}:
                candidates.append(neighbor)
            for run in runner.plan_runs(neighbor):
                runner.execute_run(run)
            result = _select_best([runner.read_results(neighbor)])
            if result and result.average_validation("accuracy") > best.average_validation("accuracy") + min_gain:
                best = result
    return best
