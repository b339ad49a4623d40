"""Initialization of a multi-host job, and synchronization between its hosts."""

import collections
import contextlib
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils

from swin_flax.core.errors import UserError

HEARTBEAT_TIMEOUT_SECONDS = 60
_LAUNCHER_VARIABLES = {"slurm": "SLURM_STEP_TASKS_PER_NODE", "ompi": "OMPI_COMM_WORLD_LOCAL_SIZE"}


def initialize_distributed(
    launcher: str | None, coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Starts JAX's distributed runtime. Arguments that are None come from `launcher`; no other cluster is probed."""
    if launcher is None and (coordinator is None or process_count is None or process_id is None):
        raise UserError("Give --coordinator, --num-processes and --process-id together, or use --distributed.")
    if launcher in _LAUNCHER_VARIABLES and _LAUNCHER_VARIABLES[launcher] not in os.environ:
        raise UserError(
            f"--distributed {launcher} needs {_LAUNCHER_VARIABLES[launcher]}. Start it with srun or mpirun."
        )
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise UserError(f"--coordinator must be HOST:PORT, not {coordinator}.")
    # JAX listens on every interface unless told otherwise.
    is_loopback = coordinator is not None and coordinator.startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_id,
            select_local_gpus(launcher, os.environ),
            # Cloud TPU has one method for virtual machines and one for Kubernetes; None lets JAX choose.
            cluster_detection_method=None if launcher == "tpu" else launcher or "deactivate",
            coordinator_bind_address=coordinator if is_loopback else None,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        )
    except ValueError as error:
        raise UserError(f"Cannot join the job: {error}") from error
    device_counts = collections.Counter(device.process_index for device in jax.devices())
    if len(set(device_counts.values())) > 1:
        raise UserError(f"The processes have {list(device_counts.values())} devices. Give each the same number.")
    if not is_primary_host():
        logging.getLogger("swin_flax").setLevel(logging.ERROR)


def select_local_gpus(launcher: str | None, environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's GPUs, as indices into those that it sees: empty for all of them, None for JAX's default.

    By default JAX gives task i of a node the visible GPU i. That leaves the other GPUs of a task idle, and fails when
    the launcher shows each task only its own.
    """
    if launcher not in _LAUNCHER_VARIABLES or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if launcher == "slurm":
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # As in `2(x3),1`.
        task_counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
        task_count, task_index = task_counts[int(environment["SLURM_NODEID"])], int(environment["SLURM_LOCALID"])
    else:
        task_count, task_index = (int(environment[f"OMPI_COMM_WORLD_LOCAL_{name}"]) for name in ("SIZE", "RANK"))
    if task_count == 1:
        return []
    visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
    if not visible_devices:
        return None
    visible_count = len(visible_devices.split(","))
    node_gpu_count = max(visible_count, int(environment.get("SLURM_GPUS_ON_NODE", 0)))
    requested = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # As in `2` or `h100:2`.
    gpus_per_task = int(requested or max(1, node_gpu_count // task_count))
    if visible_count < gpus_per_task * task_count:  # The launcher has already divided the GPUs.
        return []
    return list(range(task_index * gpus_per_task, (task_index + 1) * gpus_per_task))


@contextlib.contextmanager
def exit_on_failure() -> Iterator[None]:
    """Exits a failed host immediately. A normal exit would wait for the others, which are waiting for it."""
    try:
        yield
    except BaseException as error:
        if jax.process_count() == 1 or isinstance(error, SystemExit):  # Preempted hosts exit together.
            raise
        is_user_error = isinstance(error, UserError | OSError)
        print(f"error: {error}" if is_user_error else traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(2 if is_user_error else 1)


def is_primary_host() -> bool:
    """Whether this is the host that writes logs, reports and the bundle."""
    return jax.process_index() == 0


def gather_from_hosts(value: int) -> list[int]:
    """Returns each host's unsigned 32-bit value. Every host must call it, so it is a barrier too."""
    return [value] if jax.process_count() == 1 else multihost_utils.process_allgather(np.uint32(value)).tolist()


def synchronize_hosts() -> None:
    gather_from_hosts(0)
