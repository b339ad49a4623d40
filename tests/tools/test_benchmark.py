import json
import os
import sys

import pytest

from swin_flax.core.errors import UserError
from tools import benchmark
from tools.benchmarks import harness, models
from tools.peers.workload import Workload


def test_build_row_orients_speedup_by_unit():
    assert harness.build_row("cost", [1, 2, 9], [6], "ms")["speedup"] == 3
    assert harness.build_row("rate", [1, 2, 9], [6], "frames/s")["speedup"] == pytest.approx(1 / 3)


def test_unavailable_rows_have_no_figures(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(harness.PEER_PYTHON_ENV_VAR, raising=False)
    assert benchmark.main(["--only", "gpu", "--json", str(tmp_path / "rows.json")]) == 0
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["name"] for row in rows] == ["gpu_train", "gpu_train", "gpu_infer", "gpu_infer"]
    assert {row[key] for row in rows for key in ("ours", "peer", "speedup")} == {None}
    assert capsys.readouterr().out.count("not measured") == 4
    assert benchmark.main(["--only", "cpu_train_64"]) == 1
    assert "--peer-python" in capsys.readouterr().out
    with pytest.raises(UserError, match="no benchmark named cpu_tr"):
        benchmark.main(["--only", "cpu_tr"])


def test_run_module_measures_memory_and_reports_failure():
    process = harness.run_module("timeit", "-n1", "-r1", "b'x' * 900 * 2**20")
    assert process.peak_mb > 900
    assert "1 loop" in process.stdout
    with pytest.raises(harness.ProcessError, match="ZeroDivisionError"):
        harness.run_module("timeit", "1/0")


def test_compare_with_peers_rejects_different_logits(monkeypatch):
    monkeypatch.setenv(harness.PEER_PYTHON_ENV_VAR, sys.executable)
    monkeypatch.setattr(
        models, "_run_measurement", lambda *_, peer=False, env: {"logits": [[[0, 0]], [[0, 0.01 * peer]]]}
    )
    with pytest.raises(harness.ProcessError, match="logits differ"):
        models.compare_with_peers("cpu_train", Workload(True, (32, 32), 1))


@pytest.mark.slow
@pytest.mark.skipif(harness.PEER_PYTHON_ENV_VAR not in os.environ, reason=f"set {harness.PEER_PYTHON_ENV_VAR}")
@pytest.mark.parametrize("training", [True, False])
def test_gpu_workload_matches_timm_on_cpu(training, monkeypatch):
    monkeypatch.setattr(models, "get_peer_settings", lambda _: {"eager": (["--sdpa"], {})})
    row = models.compare_with_peers(
        "gpu", Workload(training, (32, 32), 2, three_streams=True, dtype="bfloat16", seconds=0)
    )
    assert 0 < row["logit_difference"] < 0.05
