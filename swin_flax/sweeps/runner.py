"""Trains a sweep's runs, each in a workdir named by its identity, and reads their results."""

import dataclasses
import gc
import hashlib
import logging
import re
import statistics
import traceback
from collections.abc import Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from input_pipeline.shards import Shards
from swin_flax.core.errors import UserError
from swin_flax.core.files import NewerFormatError, read_versioned_json, write_atomically
from swin_flax.core.locks import OutputLockedError, lock_directory
from swin_flax.evaluation.outputs import FORMAT_VERSION, METRICS_FILE
from swin_flax.sweeps.candidates import Candidate, serialize_identity
from swin_flax.training.data import resolve_data_directory
from swin_flax.training.job import run_training
from swin_flax.training.steps import StepFunctionCache
from swin_flax.training.workdir import read_result

FAILURE_FILE = "failure.txt"

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    label: str
    config: ConfigDict
    workdir: epath.Path

    def read_result(self) -> dict[str, Any] | None:
        """Returns result.json, with the test split's metrics.json under "metrics", or None if the run is unfinished."""
        try:
            result, metrics_file = read_result(self.workdir), self.workdir / "eval" / METRICS_FILE
            if result is None:
                return None
            return result | {"metrics": read_versioned_json(metrics_file, FORMAT_VERSION) if result["test"] else {}}
        except NewerFormatError:
            raise
        except (UserError, FileNotFoundError) as error:
            raise self.make_damage_error(error) from error

    def make_damage_error(self, cause: Exception) -> UserError:
        return UserError(f"The run in {self.workdir} is damaged. Delete that directory to train it again. ({cause})")

    def read_failure(self) -> str | None:
        path = self.workdir / FAILURE_FILE
        return path.read_text().partition("\n")[0] if path.exists() and not self.read_result() else None

    def has_ended(self) -> bool:
        return bool(self.read_result() or self.read_failure())


@dataclasses.dataclass(frozen=True)
class CandidateResult:
    """A candidate's runs over seeds and folds, each with its `Run.read_result`."""

    candidate: Candidate
    runs: list[Run]
    results: list[dict[str, Any] | None]

    @property
    def finished_count(self) -> int:
        return sum(result is not None for result in self.results)

    def get_values(self, *keys: str) -> list[float]:
        """Returns the number at the path `keys` in each result that has one."""
        values: list[Any] = self.results
        for key in keys:
            values = [value.get(key) for value in values if value is not None]
        return [value for value in values if isinstance(value, int | float)]

    def average_validation(self, metric: str) -> float:
        return statistics.fmean(self.get_values("validation", metric))


@dataclasses.dataclass
class Runner:
    workdir: epath.Path
    seeds: Sequence[int] = ()  # If empty, the config's seed.
    keep_checkpoints: bool = False
    retry_failed: bool = False

    def __post_init__(self) -> None:
        self._step_cache = StepFunctionCache()
        self._attempted_workdirs: set[epath.Path] = set()
        self._fold_cache: dict[tuple[str, bool], dict[str, Shards]] = {}

    def _open_folds(self, config: ConfigDict) -> dict[str, Shards]:
        """Cached, because validating the synthetic data set regenerates its item list."""
        key = config.data.dir, config.data.synthetic
        if key not in self._fold_cache:
            directory = resolve_data_directory(config, self.workdir)
            paths = sorted(directory.iterdir()) if directory.is_dir() else []
            folds = {path.name: Shards(path) for path in paths if re.fullmatch(r"fold\d+", path.name)}
            self._fold_cache[key] = folds or {"": Shards(directory)}
        return self._fold_cache[key]

    def plan_runs(self, candidate: Candidate) -> list[Run]:
        """Returns one run for each fold of the data and each seed."""
        config, runs = candidate.build_config(), []
        for fold, shards in self._open_folds(config).items():
            for seed in self.seeds or [config.seed]:
                # The data counts by its fingerprint, so moving it repeats no run.
                identity = serialize_identity(candidate.build_config({"seed": seed, "data.dir": shards.fingerprint}))
                digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
                stem = re.sub(r"[^\w.-]+", "_", "_".join(filter(None, [candidate.row_name[:80], fold, f"seed{seed}"])))
                run_config = candidate.build_config({"seed": seed, "data.dir": str(shards.directory)})
                label = " ".join(filter(None, [candidate.label, fold, f"seed {seed}"]))
                runs.append(Run(label, run_config, self.workdir / "runs" / f"{stem}_{digest}"))
        return runs

    def read_results(self, candidate: Candidate) -> CandidateResult:
        runs = self.plan_runs(candidate)
        return CandidateResult(candidate, runs, [run.read_result() for run in runs])

    def execute_run(self, run: Run) -> None:
        """Trains `run` unless it has ended. A failure is written to failure.txt, not raised."""
        is_retry = self.retry_failed and run.read_failure()
        if run.workdir in self._attempted_workdirs or (run.has_ended() and not is_retry):
            return
        self._attempted_workdirs.add(run.workdir)
        logger.info("\nRun %s, in %s", run.label, run.workdir)
        (run.workdir / FAILURE_FILE).unlink(missing_ok=True)
        try:
            run_training(run.config, run.workdir, self._step_cache)
        except OutputLockedError:
            logger.info("Another job is training this run.")
        except Exception as error:
            cause = " ".join(str(error).split()) or repr(error)
            logger.error("The run failed: %s", cause)
            write_atomically(run.workdir / FAILURE_FILE, f"{cause}\n\n{traceback.format_exc()}")
        else:
            if not self.keep_checkpoints:
                with lock_directory(run.workdir, wait=True):  # Another job may have the checkpoints open.
                    (run.workdir / "checkpoints").rmtree(missing_ok=True)
        gc.collect()  # Frees this run's state before the next run allocates its own.
