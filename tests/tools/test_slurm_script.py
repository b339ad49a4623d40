"""tools/cluster/slurm.sbatch, with stub Slurm commands."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools/cluster/slurm.sbatch"
STUBS = {
    "srun": 'printf "%s|" "$@"; echo; exit "${SRUN_STATUS:-143}"',
    # As in Slurm 22.05, the ID of an array selects all of its elements.
    "squeue": '[[ $3 == "${SLURM_ARRAY_JOB_ID:-}" ]] && echo RUNNING; echo "${JOB_STATE:-RUNNING}"',
    "scontrol": 'echo "$*"',
}


@pytest.fixture
def run_script(tmp_path):
    """run_script(*arguments, **environment) returns srun's arguments, the scontrol calls and the exit code."""
    for name, body in STUBS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run_with_stubs(*arguments, **environment):
        environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "100"}
        process = subprocess.run(["bash", SCRIPT, *arguments], env=environment, capture_output=True, text=True)
        srun_line, *scontrol_calls = process.stdout.splitlines()
        return srun_line.split("|")[:-1], scontrol_calls, process.returncode

    return run_with_stubs


def test_script_distributes_and_requeues_train(run_script):
    arguments, calls, exit_code = run_script("train", "--workdir", "my run", SLURM_CPUS_PER_TASK="13")
    assert arguments[1:3] == ["--cpus-per-task=13", "python"]
    assert arguments[-5:] == ["train", "--distributed", "slurm", "--workdir", "my run"]
    assert (calls, exit_code) == (["requeue 100"], 143)


@pytest.mark.parametrize(("verb", "calls"), [("prepare", ["requeue 100"]), ("sweep", ["requeue 100"]), ("export", [])])
def test_script_runs_other_commands_once_with_their_own_flags(run_script, verb, calls):
    arguments, actual_calls, _ = run_script(verb, "--flag")
    assert arguments[-2:] == [verb, "--flag"]
    assert "--ntasks=1" in arguments
    assert actual_calls == calls


@pytest.mark.parametrize(("task_id", "first_id", "step"), [(2, 0, 1), (3, 1, 1), (14, 10, 2)])
def test_script_indexes_array_from_zero_and_requeues_one_element(run_script, task_id, first_id, step):
    array = {"JOB_ID": 100, "TASK_ID": task_id, "TASK_MIN": first_id, "TASK_STEP": step, "TASK_COUNT": 3}
    arguments, calls, _ = run_script("sweep", **{f"SLURM_ARRAY_{name}": str(value) for name, value in array.items()})
    assert arguments[-4:] == ["--index", "2", "--count", "3"]
    assert calls == [f"requeue 100_{task_id}"]


@pytest.mark.parametrize("environment", [{"SRUN_STATUS": "0"}, {"SRUN_STATUS": "2"}, {"JOB_STATE": "COMPLETING"}])
def test_script_does_not_requeue_finished_failed_or_cancelled_job(run_script, environment):
    assert run_script("train", **environment)[1:] == ([], int(environment.get("SRUN_STATUS", 143)))
