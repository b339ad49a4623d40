import re
import subprocess
import sys
import types

import pytest

from swin_flax.config.experiments import load_experiment
from swin_flax.training.dry_run import build_abstract_steps, trace_step
from swin_flax.training.sharding import ShardingStrategy


def run_dry_run(*arguments):
    command = [sys.executable, "-m", "swin_flax.train", "--dry-run", *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(re.findall(r"^(.+?): +(.+)$", output, re.MULTILINE))


def parse_shard_factor(report):
    return float(re.search(r"1/([\d.]+) of", report["State per device"])[1])


@pytest.mark.parametrize(("platform", "lowering_platform"), [("tpu", "tpu"), ("gpu", "cuda")])
def test_full_size_step_lowers_stacked_for_accelerators(platform, lowering_platform):
    device = types.SimpleNamespace(platform=platform, compute_capability="8.0")
    steps = build_abstract_steps(load_experiment("swt_dd_3s").build_config(), ShardingStrategy("data"), device=device)
    program = trace_step(steps).lower(lowering_platforms=(lowering_platform,)).as_text()
    assert "tensor<32x224x224x3xui8>" in program
    assert re.search(r"dot_general.*tensor<3x96x288xbf16>", program)
    # Only the CPU ops have barriers and gathers of tokens.
    assert not re.search(r"optimization_barrier|(gather|scatter).*bf16", program)


def test_dry_run_reports_sharding_without_data():
    model = ["--config.model.backbone=swin_test", "--config.model.streams=eye", "--config.model.hidden=512,512"]
    report = run_dry_run(
        "--config",
        "swt_dd_3s",
        "--devices",
        "8",
        "--config.compute.layout=fsdp",
        *model,
        "--config.model.image_size=16",
    )
    assert 5 < parse_shard_factor(report) <= 8
    assert "all-gather 1.0 MiB" in report["Collective results per device"]
    # Six for each weight of a dense layer: a multiplication and an addition, once forwards and twice backwards.
    assert 6 * 512 * 512 < 1e9 * float(re.search(r"([\d.]+) G an example", report["FLOPs"])[1]) < 4e6


@pytest.mark.slow
def test_full_size_step_compiles_for_64_devices():
    report = run_dry_run(
        "--config", "swt_dd_3s", "--devices", "64", "--config.compute.layout=fsdp", "--config.data.batch_size=256"
    )
    assert 50 < parse_shard_factor(report) <= 64
    # Each weight is gathered once and each gradient reduced once; more means that activations are being split.
    weights_mib = 4 * int(report["Parameters"].split()[0].replace(",", "")) / 2**20
    assert sum(map(float, re.findall(r"([\d.]+) MiB", report["Collective results per device"]))) < 2.1 * weights_mib
