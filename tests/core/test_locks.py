import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from etils import epath

from swin_flax.core import files, locks
from swin_flax.core.errors import UserError

HOLD_LOCK = """
import sys
from swin_flax.core import locks
with getattr(locks, sys.argv[1])(sys.argv[2]):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["disk", "object_storage"])
def directory(request, tmp_path, monkeypatch):
    """A local directory, which the product treats as a bucket for the parameter object_storage."""

    def upload_object(path, text):
        with tempfile.NamedTemporaryFile("w", dir=tmp_path.parent, delete=False) as file:
            file.write(text)
        Path(file.name).replace(path)

    if request.param == "object_storage":
        monkeypatch.setattr(type(epath.Path(tmp_path)), "write_text", upload_object)
        monkeypatch.setattr(files, "is_local", lambda _: False)
        monkeypatch.setattr(locks, "LEASE_RENEWAL_SECONDS", 0.2)
    return tmp_path


@pytest.mark.parametrize("lock", [locks.lock_directory, locks.lock_path])
def test_lock_excludes_live_process_and_not_killed_one(lock, tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK, lock.__name__, tmp_path / "output"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(locks.OutputLockedError, match="output"), lock(tmp_path / "output"):
            pass
        holder.kill()
    with lock(tmp_path / "output"):
        pass
    assert not list(tmp_path.rglob("*.lock"))


def test_lock_directory_refuses_second_holder(directory):
    with locks.lock_directory(directory), pytest.raises(locks.OutputLockedError), locks.lock_directory(directory):
        pass


def test_lock_directory_ignores_stale_lock_file(directory):
    (directory / locks.LOCK_FILE).write_text("a killed process")
    with locks.lock_directory(directory):
        pass
    assert not list(directory.iterdir())


def test_lock_directory_waits_for_release(directory):
    def acquire_lock():
        with locks.lock_directory(directory, wait=True):
            return (directory / "released").exists()

    with ThreadPoolExecutor(1) as threads, locks.lock_directory(directory):
        saw_release = threads.submit(acquire_lock)
        time.sleep(1)
        (directory / "released").touch()
    assert saw_release.result()


def test_lock_directory_serializes_waiting_writers(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment_counter(_):
        with locks.lock_directory(tmp_path, wait=True):
            count = int(counter.read_text())
            time.sleep(0.02)
            counter.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment_counter, range(12)))
    assert counter.read_text() == "12"


def test_lock_path_removes_only_partial_files_of_its_path(tmp_path):
    for name in (".model[1].onnx.0123abcd.partial", ".other.onnx.0123abcd.partial"):
        (tmp_path / name).touch()
    with locks.lock_path(tmp_path / "model[1].onnx"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [".other.onnx.0123abcd.partial"]


def test_claim_outputs_allows_retry_and_protects_foreign_files(tmp_path):
    with pytest.raises(KeyboardInterrupt), locks.claim_outputs(tmp_path, ["a.csv", "b.csv"]):
        (tmp_path / "a.csv").write_text("first")
        raise KeyboardInterrupt
    with locks.claim_outputs(tmp_path, ["a.csv", "b.csv"]):
        (tmp_path / "a.csv").write_text("second")
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]
    with pytest.raises(UserError, match=r"a\.csv exists"), locks.claim_outputs(tmp_path, ["a.csv"]):
        pass
    with locks.claim_outputs(tmp_path, ["a.csv"], replaceable=["a.csv"]):
        pass
