import logging
import os
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from input_pipeline.preparation.pipeline import prepare_synthetic

# Set before JAX loads, and inherited by xdist's workers and by the commands that tests start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", "-1")  # With a limit, processes wait for one lock.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _CACHE_DIRECTORY = tempfile.TemporaryDirectory(prefix="swin_flax_tests_")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE_DIRECTORY.name

TINY_SETTINGS = {
    "model.backbone": "swin_test",
    "model.image_size": "16",
    "model.sizes.eyes": "default",
    "data.batch_size": "16",
    "train.epochs": "2",
    "train.report": "false",
}


@pytest.fixture(autouse=True)
def _restore_logging():
    """`cli.run_command` sends logs to the stderr of the test that called it."""
    yield
    for logger in map(logging.getLogger, ("swin_flax", "input_pipeline")):
        logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def test_data_directory():
    if "SWIN_FLAX_TEST_DATA" not in os.environ:
        pytest.skip("set SWIN_FLAX_TEST_DATA to the directory of real images and clips")
    return Path(os.environ["SWIN_FLAX_TEST_DATA"])


@pytest.fixture(scope="session")
def create_once(tmp_path_factory):
    """create_once(name, make) calls make(path) in only one of xdist's workers, and returns the path."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def create(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / f"{name}.done").exists():
                make(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return create


@pytest.fixture(scope="session")
def synthetic_shards(create_once):
    return create_once("synthetic_shards", lambda path: prepare_synthetic(path, examples=410, subjects=20))


@pytest.fixture(scope="session")
def make_train_flags(synthetic_shards):
    """make_train_flags(workdir, settings): train's arguments for a three-stream FiLM model that takes seconds."""

    def make_flags(workdir, settings=None):
        merged = TINY_SETTINGS | {"data.dir": synthetic_shards} | (settings or {})
        return ["--config", "quickstart", "--workdir", str(workdir), *(f"--config.{k}={v}" for k, v in merged.items())]

    return make_flags


@pytest.fixture(scope="session")
def trained_run(create_once, make_train_flags):
    from swin_flax import train

    return create_once("trained_run", lambda path: train.main(make_train_flags(path)))
