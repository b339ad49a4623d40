"""Real processes on loopback: several devices, several hosts, and kills."""

import os
import random
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from input_pipeline.shards import Shards
from swin_flax.training.distributed import HEARTBEAT_TIMEOUT_SECONDS

TIMEOUT_SECONDS = 600


@pytest.fixture
def start_job(runs, tmp_path):
    """start_job(workdir, settings, hosts, devices) starts a job and returns its processes."""
    started = []

    def start_processes(workdir, settings=None, hosts=1, devices=1):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
        for host in range(hosts):
            cluster = ["--coordinator", coordinator, "--num-processes", str(hosts), "--process-id", str(host)]
            command = [
                sys.executable,
                "-m",
                "swin_flax.train",
                *runs.make_flags(workdir, settings),
                *cluster * (hosts > 1),
            ]
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
            started.append(subprocess.Popen(command, env=environment, start_new_session=True))
        return started[-hosts:]

    yield start_processes
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for_exit_codes(processes, timeout=TIMEOUT_SECONDS):
    return [process.wait(timeout) for process in processes]


def wait_until(condition, processes):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes)
        time.sleep(0.002)


def get_latest_started_step(workdir):
    """Returns the step of the latest checkpoint, complete or not."""
    return max((int(directory.name) for directory in workdir.glob("checkpoints/*")), default=0)


# Four devices split the first hidden kernel along one side, and the second along both.
LONGER = {"model.hidden": "258,18", "optimizer.average": "ema", "train.epochs": 6}


@pytest.fixture(scope="session")
def longer_reference(create_once, runs, synthetic_shards):
    assert len(Shards(synthetic_shards).records("test")) % 4, "the test split should not divide evenly"
    return create_once("longer_reference", lambda path: runs.train(path, LONGER))


def test_signal_stops_both_hosts_and_other_topology_resumes(start_job, runs, longer_reference, tmp_path):
    processes = start_job(tmp_path, LONGER, hosts=2, devices=2)
    wait_until(lambda: get_latest_started_step(tmp_path) >= 12, processes)
    processes[1].send_signal(signal.SIGTERM)
    assert wait_for_exit_codes(processes) == [143, 143]
    assert wait_for_exit_codes(start_job(tmp_path, LONGER | {"compute.layout": "fsdp"}, devices=4)) == [0]
    runs.assert_close(tmp_path, longer_reference)


@pytest.mark.parametrize(("layout", "killed_host"), [("fsdp", 1), pytest.param("data", 0, marks=pytest.mark.slow)])
def test_killed_host_terminates_job_and_restart_resumes(
    start_job, runs, longer_reference, tmp_path, layout, killed_host
):
    settings = LONGER | {"compute.layout": layout}
    processes = start_job(tmp_path, settings, hosts=2, devices=2)
    wait_until(lambda: get_latest_started_step(tmp_path) >= 18, processes)
    time.sleep(0.05)
    processes[killed_host].kill()
    assert 0 not in wait_for_exit_codes(processes, 2 * HEARTBEAT_TIMEOUT_SECONDS + 30)
    assert runs.list_saved_steps(tmp_path)
    assert wait_for_exit_codes(start_job(tmp_path, settings, hosts=2, devices=2)) == [0, 0]
    runs.assert_close(tmp_path, longer_reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "hosts", "devices"), [("data", 1, 4), ("fsdp", 1, 4), ("data", 2, 2), ("fsdp", 2, 2)]
)
def test_distributed_job_matches_one_device(start_job, runs, longer_reference, tmp_path, layout, hosts, devices):
    assert wait_for_exit_codes(start_job(tmp_path, LONGER | {"compute.layout": layout}, hosts, devices)) == [0] * hosts
    runs.assert_close(tmp_path, longer_reference)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_resume_is_exact_after_random_kills(start_job, runs, tmp_path, kills):
    settings, workdir = {"train.epochs": 5 * kills, "train.patience": 0}, tmp_path / "killed"
    rng, interrupted_save_count = random.Random(0), 0
    for kill in range(kills):
        before = get_latest_started_step(workdir)
        processes = start_job(workdir, settings)
        wait_until(lambda: get_latest_started_step(workdir) > before + 6, processes)  # noqa: B023
        time.sleep(rng.uniform(0, 0.01) if kill % 2 else rng.uniform(0, 0.4))
        processes[0].kill()
        assert wait_for_exit_codes(processes) == [-signal.SIGKILL]
        interrupted_save_count += get_latest_started_step(workdir) not in runs.list_saved_steps(workdir)
    assert interrupted_save_count
    runs.assert_identical(runs.train(workdir, settings), runs.train(tmp_path / "uninterrupted", settings))
    assert {file.name for file in (workdir / "model").iterdir()} == {"model.json", "model.safetensors"}


def test_loader_workers_ignore_sigterm_and_exit_with_parent(start_job, runs, tmp_path):
    settings = {"data.workers": 1, "train.epochs": 1000, "train.patience": 0}
    for send, code in (
        (lambda pid: os.killpg(pid, signal.SIGTERM), 143),
        (lambda pid: os.kill(pid, signal.SIGKILL), -9),
    ):
        before = get_latest_started_step(tmp_path)
        (process,) = start_job(tmp_path, settings)
        wait_until(lambda: get_latest_started_step(tmp_path) > before, [process])  # noqa: B023
        children = psutil.Process(process.pid).children(recursive=True)
        send(process.pid)
        assert process.wait(TIMEOUT_SECONDS) == code
        assert children
        alive = psutil.wait_procs(children, timeout=10)[1]
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_batch_norm_on_four_devices_matches_one(start_job, runs, tmp_path):
    settings = {"model.backbone": "eye_net", "model.image_size": 24, "optimizer.name": "sgd", "train.epochs": 1}
    assert wait_for_exit_codes(start_job(tmp_path / "four", settings, devices=4)) == [0]
    runs.assert_close(tmp_path / "four", runs.train(tmp_path / "one", settings))


def test_stacked_encoders_on_eight_devices_match_one_and_share_checkpoints(start_job, runs, tmp_path):
    settings = {"model.streams": "eyes,mouth,face", "model.sizes.face": 8, "optimizer.average": "ema"}
    settings |= {"optimizer.schedule": "constant", "optimizer.warmup_epochs": 0}  # Independent of train.epochs.
    workdir, stacked = tmp_path / "mixed", settings | {"compute.kernels": "reference"}
    assert wait_for_exit_codes(start_job(workdir, stacked | {"train.epochs": 1}, devices=8)) == [0]
    runs.train(workdir, settings | {"train.epochs": 2})
    assert wait_for_exit_codes(start_job(workdir, stacked | {"compute.layout": "fsdp"}, devices=8)) == [0]
    runs.assert_close(workdir, runs.train(tmp_path / "one_device", settings))
