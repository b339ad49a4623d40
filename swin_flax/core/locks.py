"""Keeps two processes from writing one output, and lets a command that failed or was killed run again."""

import contextlib
import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock
from etils import epath

from swin_flax.core import files
from swin_flax.core.errors import UserError

LOCK_FILE = ".lock"
CLAIM_FILE = ".incomplete"
LEASE_RENEWAL_SECONDS = 5.0

logger = logging.getLogger(__name__)


class OutputLockedError(UserError):
    def __init__(self, output: epath.PathLike) -> None:
        super().__init__(f"Another process is writing {output}. Wait for it, stop it, or choose another path.")


@contextlib.contextmanager
def lock_directory(directory: epath.PathLike, *, wait: bool = False) -> Iterator[None]:
    """Creates `directory` and holds its lock, which is a file inside it. Locks are not reentrant.

    Raises:
        OutputLockedError: A live process holds the lock, and `wait` is false.
    """
    with _hold_lock(epath.Path(directory) / LOCK_FILE, directory, wait):
        yield


@contextlib.contextmanager
def lock_path(path: epath.PathLike, *, wait: bool = False) -> Iterator[None]:
    """Like `lock_directory`, for a file or for a directory that a rename will replace. The lock is beside `path`."""
    target = Path(path).resolve() if files.is_local(path) else epath.Path(path)
    with _hold_lock(epath.Path(target.with_name(f".{target.name}{LOCK_FILE}")), path, wait):
        files.remove_partial_files(target.parent, target.name)
        yield


@contextlib.contextmanager
def claim_outputs(
    directory: epath.PathLike, names: Collection[str], replaceable: Collection[str] = ()
) -> Iterator[None]:
    """Records which entries of a locked directory the block will write, so that a retry may replace them.

    Args:
        directory: The output directory. The caller holds its lock.
        names: The files and subdirectories that the block writes.
        replaceable: Existing entries that the caller recognizes as its own, from a run that finished.

    Raises:
        UserError: One of `names` exists, and is neither in `replaceable` nor left by a run that failed.
    """
    directory = epath.Path(directory)
    claim_file = directory / CLAIM_FILE
    claimed = set(claim_file.read_text().split("\0")) if claim_file.exists() else set()
    for name in names:
        if name not in claimed and name not in replaceable and (directory / name).exists():
            raise UserError(
                f"{directory / name} exists and is not from an earlier run of this command. Choose another --output."
            )
        files.remove_partial_files(directory, name)
    files.write_atomically(claim_file, "\0".join(sorted({*claimed, *names})))
    yield
    claim_file.unlink()


@contextlib.contextmanager
def _hold_lock(lock_file: epath.Path, output: epath.PathLike, wait: bool) -> Iterator[None]:
    if lock_file.parent.exists() and not lock_file.parent.is_dir():
        raise UserError(f"{lock_file.parent} is a file, and the output needs a directory there. Choose another path.")
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if files.is_local(lock_file):
            try:  # The kernel releases this lock when its process dies.
                stack.enter_context(filelock.FileLock(os.fspath(lock_file), blocking=wait))
            except filelock.Timeout:
                raise OutputLockedError(output) from None
            stack.callback(lock_file.unlink, missing_ok=True)  # filelock retries if it locks an unlinked file.
        else:
            owner = uuid.uuid4().hex
            while not _acquire_lease(lock_file, owner):
                if not wait:
                    raise OutputLockedError(output)
            stack.enter_context(_renew_lease(lock_file, owner))
        yield


def _read_lease(lock_file: epath.Path) -> str:
    try:
        return lock_file.read_text()
    except FileNotFoundError:
        return ""


def _acquire_lease(lock_file: epath.Path, owner: str) -> bool:
    """Object storage has no locks. The holder keeps rewriting a file, so an unchanged file is a dead process's."""
    if lease := _read_lease(lock_file):
        logger.info("Checking whether the process that wrote %s still runs.", lock_file)
        time.sleep(4 * LEASE_RENEWAL_SECONDS)
        if _read_lease(lock_file) not in ("", lease):
            return False
    lock_file.write_text(owner)
    time.sleep(LEASE_RENEWAL_SECONDS / 2)  # Of two processes that start together, the last writer gets the lease.
    return _read_lease(lock_file) == owner


@contextlib.contextmanager
def _renew_lease(lock_file: epath.Path, owner: str) -> Iterator[None]:
    released = threading.Event()

    def renew_until_released() -> None:
        while not released.wait(LEASE_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # The next renewal is still in time.
                if not _read_lease(lock_file).startswith(owner):
                    logger.error("Another process took %s while this one was stalled. Stopping.", lock_file)
                    os.kill(os.getpid(), signal.SIGKILL)  # Any further write would damage that process's output.
                lock_file.write_text(f"{owner} {time.time()}")

    thread = threading.Thread(target=renew_until_released, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        lock_file.unlink(missing_ok=True)
