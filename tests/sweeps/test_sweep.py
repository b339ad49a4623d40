import concurrent.futures
import csv
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image

from input_pipeline.preparation.pipeline import prepare_synthetic
from swin_flax import compare, prepare, sweep
from swin_flax.config.settings import defaults, flatten_config
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_json
from swin_flax.core.locks import lock_directory
from swin_flax.sweeps import runner
from swin_flax.sweeps.candidates import Candidate, serialize_identity
from swin_flax.training.workdir import write_result


def read_results_table(workdir):
    with (workdir / "results.csv").open() as file:
        return {row["configuration"]: row for row in csv.DictReader(file)}


@pytest.fixture
def run_stub_sweep(monkeypatch, synthetic_shards, tmp_path):
    """Runs sweeps whose runs score by a formula, to test the planning and the choice apart from the training."""
    trained = []

    def train_stub(config, workdir, _steps):
        trained.append(config)
        if config.model.dropout == 0.9:
            raise RuntimeError("out of <memory> | *really*")
        validation = 0.5 + 0.1 * (config.model.conditioning == "film") + 0.1 * (config.model.head == "mlp")
        validation += 0.1 * (config.optimizer.learning_rate == 1e-4) + config.seed / 100
        test = 1 - validation  # So that a choice made on the test split shows.
        metrics = {"format_version": 1, "accuracy": test, "precision": None if config.seed else test}
        write_json(workdir / "eval/metrics.json", metrics)
        write_result(workdir, {"validation": {"accuracy": validation, "loss": 1}, "test": {"accuracy": test}})

    def run_sweep(config, *arguments, data=synthetic_shards):
        trained.clear()
        sweep.main(["--config", config, "--workdir", str(tmp_path / "sweep"), f"--config.data.dir={data}", *arguments])
        return list(trained)

    monkeypatch.setattr(runner, "run_training", train_stub)
    monkeypatch.setattr("swin_flax.sweeps.pooling._pool_folds", lambda *_: None)
    monkeypatch.setattr(runner.gc, "collect", lambda: None)
    return run_sweep


def test_sweep_aggregates_seeds_and_selects_on_validation(run_stub_sweep, tmp_path):
    grid = "--grid", "model.head", "linear", "mlp", "--grid", "model.conditioning", "none", "film", "--seeds", "0", "2"
    assert len(run_stub_sweep("quickstart", *grid)) == 8
    rows = read_results_table(tmp_path / "sweep")
    assert [name for name, row in rows.items() if row["selected"] == "yes"] == ["head=mlp conditioning=film"]
    row = rows["head=linear conditioning=none"]
    assert (float(row["accuracy"]), float(row["accuracy_std"])) == pytest.approx((0.49, 0.02 / 2**0.5))
    assert row["precision"] == ""
    assert "0 of 2 matched configurations; the median change is -10.00" in (tmp_path / "sweep/results.md").read_text()
    assert [config.seed for config in run_stub_sweep("quickstart", *grid, "1")] == [1] * 4


def test_sweep_reports_gain_for_each_attribute_against_one_baseline(run_stub_sweep, tmp_path):
    grid = "--grid", "model.conditioning", "none", "film", "--grid", "model.condition_on", "gender", "glasses"
    assert len(run_stub_sweep("quickstart", *grid)) == 3
    markdown = (tmp_path / "sweep/results.md").read_text()
    assert re.search(r"conditioning=film condition_on=glasses +\| +true \| +1 \| +-10.00 \|", markdown)
    for attribute in ("gender", "glasses"):
        assert f"{attribute.capitalize()} raised test accuracy in 0 of 1" in markdown
        Image.open(tmp_path / f"sweep/{attribute}_gain.png").verify()


def test_sweep_partitions_runs_among_array_jobs(run_stub_sweep, tmp_path):
    jobs = [run_stub_sweep("algorithm1", "--index", str(index), "--count", "4") for index in (2, 0, 3, 1)]
    assert [len(job) for job in jobs[:3]] == [8, 8, 8]
    assert len(jobs[3]) > 8
    configs = [config.to_json() for job in jobs for config in job]
    assert len(configs) == len(set(configs)) == len(read_results_table(tmp_path / "sweep"))
    assert run_stub_sweep("algorithm1") == []


def test_refinement_reaches_best_settings(run_stub_sweep, tmp_path):
    run_stub_sweep("algorithm1", "--samples", "1", "--config.model.image_size=96")
    rows = read_results_table(tmp_path / "sweep")
    assert float(list(rows.values())[1]["validation_accuracy"]) < 0.8
    (selected,) = (row for row in rows.values() if row["selected"] == "yes")
    assert float(selected["validation_accuracy"]) == pytest.approx(0.8)
    assert "image_size" not in selected["configuration"]


def test_sweep_records_failed_run_and_continues(run_stub_sweep, tmp_path):
    grid = "--grid", "model.dropout", "0.9", "0.1"
    assert len(run_stub_sweep("quickstart", *grid)) == 2
    assert [(row["runs"], row["failed"]) for row in read_results_table(tmp_path / "sweep").values()] == [
        ("0", "1"),
        ("1", "0"),
    ]
    assert r"out of \<memory\> \| \*really\*" in (tmp_path / "sweep/results.md").read_text()
    assert run_stub_sweep("quickstart", *grid) == []
    assert len(run_stub_sweep("quickstart", *grid, "--retry-failed")) == 1
    with pytest.raises(UserError, match="Every run failed"):
        run_stub_sweep("quickstart", "--config.model.dropout=0.9")


def test_identity_matches_released_hash():
    assert hashlib.sha256(Candidate({}).identity.encode()).hexdigest().startswith("e7ae2b8b14f5")
    changes = {}, {"data.most_per_subject": 5}, {"compute.cpu_bfloat16": True}, {"model.eye_zoom": "2x1"}
    assert len({Candidate(settings).identity for settings in changes}) == 4


def test_identity_ignores_execution_settings_and_new_defaults(monkeypatch):
    expected = Candidate({}).identity
    new_defaults = {"compute.kernels": "auto", "compute.deterministic": False, "model.new_setting": 0}
    monkeypatch.setattr("swin_flax.sweeps.candidates._DEFAULT_SETTINGS", flatten_config(defaults()) | new_defaults)
    config = Candidate({"compute.remat": True, "data.workers": 3}).build_config().unlock()
    config.compute.kernels, config.compute.deterministic, config.model.new_setting = "triton", True, 0
    assert serialize_identity(config) == expected
    config.model.new_setting = 1
    assert serialize_identity(config) != expected


@pytest.mark.parametrize("name", ["result.json", "eval/metrics.json"])
def test_sweep_recovers_from_damaged_run_as_advised(run_stub_sweep, tmp_path, name):
    run_stub_sweep("quickstart", "--seeds", "0", "1")
    next(tmp_path.glob(f"sweep/runs/seed1_*/{name}")).write_text('{"format_ver')
    with pytest.raises(UserError, match="Delete that directory") as error:
        run_stub_sweep("quickstart", "--seeds", "0", "1")
    shutil.rmtree(re.search(r"The run in (\S+) is damaged", str(error.value))[1])
    assert [config.seed for config in run_stub_sweep("quickstart", "--seeds", "0", "1")] == [1]


def test_sweep_waits_for_lock_before_writing_table(run_stub_sweep, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with lock_directory(tmp_path / "sweep"):
            job = pool.submit(run_stub_sweep, "quickstart")
            while not job.done() and not list(tmp_path.glob("sweep/runs/*/result.json")):
                time.sleep(0.02)
            assert not concurrent.futures.wait([job], timeout=0.5).done
            assert not (tmp_path / "sweep/results.csv").exists()
        job.result()
    assert read_results_table(tmp_path / "sweep")["base"]["runs"] == "1"


def test_sweep_trains_rows_on_every_fold(run_stub_sweep, synthetic_shards, tmp_path):
    for fold in ("fold0", "fold1"):
        summary = (synthetic_shards / "summary.json").read_text().replace('"fingerprint": "', f'"fingerprint": "{fold}')
        (tmp_path / fold).mkdir()
        (tmp_path / fold / "summary.json").write_text(summary)
    trained = run_stub_sweep("paper2:cew_vgg*", data=tmp_path)
    assert [(config.model.backbone, config.data.dir[-5:]) for config in trained] == [
        (backbone, fold) for backbone in ("vgg19_attention", "vgg19") for fold in ("fold0", "fold1")
    ]


def test_sweep_pools_folds(tmp_path, make_train_flags):
    prepare.main(["--dataset=synthetic", "--examples=120", "--folds=2", f"--output={tmp_path / 'folds'}"])
    settings = {"data.dir": tmp_path / "folds", "model.streams": "eyes", "train.epochs": 1}
    arguments = [*make_train_flags(tmp_path, settings), "--grid", "optimizer.learning_rate", "1e-3", "1e-2"]
    sweep.main([*arguments, "--index=0", "--count=2"])
    assert not (tmp_path / "pooled").exists()
    sweep.main(arguments)
    slow, fast = sorted((tmp_path / "pooled").iterdir())
    assert slow.name == "learning_rate=0.001_seed0"
    pooled = json.loads((slow / "metrics.json").read_text())
    runs = [tmp_path / name for name in (slow / "runs.txt").read_text().split()]
    folds = [json.loads((run / "eval/metrics.json").read_text()) for run in runs]
    assert (pooled["examples"], pooled["subjects"]) == (120, sum(fold["subjects"] for fold in folds))
    assert pooled["accuracy"] == pytest.approx(sum(fold["accuracy"] * fold["examples"] for fold in folds) / 120)
    assert {"synthetic", "pooled_folds"} <= {notice["kind"] for notice in pooled["notices"]}
    assert "repeated_subjects" not in {notice["kind"] for notice in pooled["notices"]}
    compare.main([f"--baseline={slow}", f"--candidate={fast}", f"--output={tmp_path / 'gain'}"])
    assert json.loads((tmp_path / "gain/comparison.json").read_text())["examples"] == 120


def test_prepare_synthetic_allows_concurrent_jobs(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(prepare_synthetic, tmp_path / "new/synthetic", 60, 6) for _ in range(3)]
    assert len({job.result().fingerprint for job in jobs}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", "model.fusoin", "sum"], "Did you mean model.fusion"),
        (["--grid", "model.fusion"], "Give each setting once"),
        (["--grid", "model.freeze", "0", "all"], "random weights"),
        (["--grid", "compute.remat", "true", "false"], "would share one run"),
        (["--index", "2", "--count", "2"], "--index=2 and --count=2"),
        (["--grid", "train.epochs", *map(str, range(1, 10_002))], "the limit is 10,000"),
    ],
)
def test_sweep_rejects_invalid_arguments_before_training(run_stub_sweep, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        run_stub_sweep("quickstart", *arguments)
    assert not (tmp_path / "sweep/runs").exists()


@pytest.mark.parametrize(
    "size",
    [
        ["--samples=1", "--no-refine", "--config.model.streams=eyes"],
        pytest.param(["--samples=2"], marks=pytest.mark.slow),
    ],
    ids=["short", "whole"],
)
def test_sweep_resumes_after_kill_without_repeating_runs(tmp_path, size):
    arguments = ["--config", "quickstart_search", "--workdir", str(tmp_path), *size]
    process = subprocess.Popen([sys.executable, "-m", "swin_flax.sweep", *arguments], start_new_session=True)
    try:
        while len(list(tmp_path.glob("runs/*/config.json"))) < (2 if "--no-refine" in size else 3):
            assert process.poll() is None
            time.sleep(0.05)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    finished = {file: file.stat().st_mtime_ns for file in tmp_path.glob("runs/*/result.json")}
    assert finished
    sweep.main(arguments)
    assert {file: file.stat().st_mtime_ns for file in finished} == finished
    rows = read_results_table(tmp_path)
    assert {row["runs"] for row in rows.values()} == {"1"}
    for name in (name for name in rows if name.endswith("=none")):
        assert float(rows[name.replace("=none", "=film")]["accuracy"]) > float(rows[name]["accuracy"]) + 0.05
    assert next(name for name, row in rows.items() if row["selected"] == "yes").endswith("=film")
    Image.open(tmp_path / "gender_gain.png").verify()
