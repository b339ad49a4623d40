"""The GPUs that each task of a launcher gets. tests/training/test_cluster.py starts real processes."""

import os
from unittest import mock

import jax
import pytest
from jax._src import distributed as jax_distributed

from swin_flax.core.errors import UserError
from swin_flax.training.distributed import initialize_distributed, select_local_gpus

ALL_VISIBLE = []


def make_slurm_environment(tasks_per_node, visible_devices, node_id=0, local_id=1, **variables):
    variables |= {"STEP_TASKS_PER_NODE": tasks_per_node, "NODEID": node_id, "LOCALID": local_id}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()} | {
        "CUDA_VISIBLE_DEVICES": visible_devices
    }


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (make_slurm_environment("4(x2)", "0,1,2,3", node_id=1, local_id=3), [3]),  # --gres gpu:4
        (make_slurm_environment("2", "5,7"), [1]),  # Part of a node: indices are relative to the visible GPUs.
        (make_slurm_environment("2", "0,1,2,3"), [2, 3]),
        (make_slurm_environment("4(x2),2", "0,1,2,3", node_id=2), [2, 3]),
        (make_slurm_environment("1(x2)", "0,1,2,3", local_id=0), ALL_VISIBLE),
        (make_slurm_environment("1", "", local_id=0), ALL_VISIBLE),
        (make_slurm_environment("4", "0", GPUS_PER_TASK=1), ALL_VISIBLE),
        (make_slurm_environment("4", "GPU-8932f937"), ALL_VISIBLE),  # --ntasks-per-gpu 1
        (make_slurm_environment("2", "2,3", GPUS_PER_TASK="h100:2"), ALL_VISIBLE),
        (make_slurm_environment("2", "2,3", GPUS_ON_NODE=4), ALL_VISIBLE),  # --gpu-bind per_task:2
        (make_slurm_environment("2", "0,1,2,3", GPUS_PER_TASK=2), [2, 3]),  # --gpu-bind none
        (make_slurm_environment("2", ""), None),
        (make_slurm_environment("2", "0,1") | {"JAX_LOCAL_DEVICE_IDS": "0"}, None),
    ],
)
def test_select_local_gpus_divides_slurm_node(environment, expected):
    assert select_local_gpus("slurm", environment) == expected


@pytest.mark.parametrize(("launcher", "expected"), [("ompi", [2, 3]), ("tpu", None), (None, None)])
def test_select_local_gpus_reads_only_named_launcher(launcher, expected):
    environment = {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
    assert select_local_gpus(launcher, environment | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}) == expected


@pytest.mark.parametrize(("visible_devices", "expected"), [("0,1,2,3", "2,3"), ("1", None)])
def test_initialize_distributed_sets_jax_visible_devices(visible_devices, expected):
    """Runs JAX's own Slurm detection, with a mock in place of its network client."""
    job = {"JOB_ID": 7, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2, "PROCID": 1}
    with (
        mock.patch.dict(os.environ, make_slurm_environment("2", visible_devices, **job)),
        mock.patch.object(jax_distributed, "_jax") as runtime,
        mock.patch.object(jax_distributed, "config") as config,
        mock.patch.object(jax_distributed, "global_state", jax_distributed.State()),
        mock.patch.object(jax_distributed.xla_bridge, "backends_are_initialized", return_value=False),
        mock.patch.object(jax, "devices", return_value=[mock.Mock(process_index=index) for index in (0, 1)]),
        mock.patch.object(jax, "process_index", return_value=0),
    ):
        initialize_distributed("slurm", "127.0.0.1:1234", None, None)
    assert runtime.get_distributed_runtime_client.call_args.args == ("127.0.0.1:1234", 1)
    assert dict(call.args for call in config.update.call_args_list).get("jax_cuda_visible_devices") == expected


def test_initialize_distributed_rejects_unequal_device_counts():
    with (
        mock.patch.object(jax.distributed, "initialize"),
        mock.patch.object(jax, "devices", return_value=[mock.Mock(process_index=index) for index in (0, 0, 1)]),
        pytest.raises(UserError, match=r"\[2, 1\] devices"),
    ):
        initialize_distributed(None, "127.0.0.1:1234", 2, 0)
