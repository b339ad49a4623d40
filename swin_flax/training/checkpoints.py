"""Asynchronous Orbax checkpoints that survive a kill, a full disk and corruption.

A checkpoint is `<step>/progress.json` and `<step>/state`. It is complete once Orbax has written its commit file, so no
directory is renamed. Orbax's `CheckpointManager` is not used: it expects its commit file in `<step>`, and would not
recognize the checkpoints of earlier releases.
"""

import contextlib
import errno
import json
import logging
import re
import zlib
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint.path import atomicity

from swin_flax.core.errors import UserError
from swin_flax.core.files import NewerFormatError, is_local, read_versioned_json, write_json
from swin_flax.training import distributed
from swin_flax.training.progress import Progress

FORMAT_VERSION = 1
RETAINED_COUNT = 2
_COMMIT_FILE = "state/commit_success.txt"

logger = logging.getLogger(__name__)


class CheckpointStore:
    """The checkpoints of one run. Every host must make the same calls."""

    def __init__(self, directory: epath.Path) -> None:
        self.directory = directory.resolve() if is_local(directory) else directory  # Orbax refuses a relative path.
        self._reader = ocp.StandardCheckpointHandler()
        # Weights hardly compress, and trying takes seconds of CPU from the steps that follow.
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)
        self._writer = ocp.AsyncCheckpointer(handler, temporary_path_class=atomicity.CommitFileTemporaryPath)
        self.latest_step = 0

    def __enter__(self) -> Self:
        logging.getLogger("absl").addFilter(_is_not_orbax_traceback)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """Waits for the pending save, even after an error. With several hosts that could deadlock, so it does not."""
        if jax.process_count() == 1:
            with contextlib.suppress(OSError, ValueError):
                self._writer.wait_until_finished()
        logging.getLogger("absl").removeFilter(_is_not_orbax_traceback)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise self._make_write_error("the run's files", error) from error

    def list_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, oldest first."""
        return sorted(
            step for step in self._list_step_directories() if (self.directory / str(step) / _COMMIT_FILE).exists()
        )

    def save(self, state: Any, progress: Progress) -> None:
        """Returns once the arrays are copied; they are written in the background."""
        if progress.step == self.latest_step:
            return
        self.wait_until_saved()
        self.latest_step = progress.step
        directory = self.directory / str(progress.step)
        metadata = {"format_version": FORMAT_VERSION, "checksum": _compute_checksum(state, progress)}
        with self._translate_write_errors():
            if distributed.is_primary_host():
                write_json(directory / "progress.json", metadata | {"progress": progress.to_json()})
            self._writer.save(directory / "state", args=ocp.args.PyTreeSave(state))

    def wait_until_saved(self) -> None:
        """Waits for the pending save, and only then deletes older checkpoints."""
        with self._translate_write_errors():
            self._writer.wait_until_finished()
        self._delete_except(self.list_steps()[-RETAINED_COUNT:])

    def restore(self, abstract_state: Any) -> tuple[Any, Progress] | None:
        """Returns the latest intact checkpoint in the shardings of `abstract_state`, and deletes any later ones."""
        steps = self.list_steps()
        for step in reversed(steps):
            restored = self._read_checkpoint(self.directory / str(step), abstract_state)
            if restored is not None:
                self.latest_step = step
                self._delete_except([older for older in steps if older <= step])
                return restored
        if steps:
            raise UserError(
                f"No checkpoint in {self.directory} can be read. Nothing was changed. "
                "Restore the directory from a backup, or delete it to train from the start. "
                "If you changed the layers of a plugin, undo that or use a new --workdir."
            )
        self._delete_except([])
        return None

    def _read_checkpoint(self, directory: epath.Path, abstract_state: Any) -> tuple[Any, Progress] | None:
        failure = None
        try:
            metadata = read_versioned_json(directory / "progress.json", FORMAT_VERSION)
            progress, expected = Progress.from_json(metadata["progress"]), metadata["checksum"]
            # The bare handler has no barrier, so one host's failure cannot block the others.
            state = self._reader.restore(directory / "state", args=ocp.args.StandardRestore(abstract_state))
        except NewerFormatError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many exception types for a damaged file.
            failure = str(error).partition("\n")[0][:200] or repr(error)
        if any(distributed.gather_from_hosts(failure is not None)):
            failure = failure or "another host could not read it"
        elif _compute_checksum(state, progress) != expected:
            failure = "it does not match its checksum"
        else:
            return state, progress
        logger.warning("Checkpoint %s is damaged (%s). Trying the one before it.", directory, failure)
        return None

    def _list_step_directories(self) -> list[int]:
        entries = self.directory.iterdir() if self.directory.exists() else ()
        return [int(entry.name) for entry in entries if entry.name.isdecimal()]

    def _delete_except(self, steps: list[int]) -> None:
        distributed.synchronize_hosts()  # Another host may still be reading.
        if distributed.is_primary_host():
            for step in set(self._list_step_directories()) - set(steps):
                # The commit file is deleted first, so that a kill here leaves no partial checkpoint marked complete.
                (self.directory / str(step) / _COMMIT_FILE).unlink(missing_ok=True)
                (self.directory / str(step)).rmtree()
        distributed.synchronize_hosts()

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as ValueError.
            raise self._make_write_error(f"the checkpoint of step {self.latest_step}", error) from error

    def _make_write_error(self, target: str, error: Exception) -> UserError:
        cause = re.sub(r" \[\w+='.*", "", str(error), flags=re.DOTALL)  # TensorStore appends its whole spec.
        intact = f"The checkpoint of step {self.list_steps()[-1]} is intact. " if self.list_steps() else ""
        return UserError(
            f"Could not write {target} to {self.directory.parent}: {cause}. {intact}"
            "If the disk is full, free some space and run the same command again."
        )


def _is_not_orbax_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a traceback of the error that `wait_until_saved` raises anyway."""
    return not (record.exc_info and "orbax" in record.pathname)


def _compute_checksum(state: Any, progress: Progress) -> int:
    """Sums the arrays' elements, as unsigned integers, and a CRC of the progress. Sharding does not change it."""
    shards = (shard for array in jax.tree.leaves(state) for shard in array.addressable_shards if shard.replica_id == 0)
    array_sum = sum(int(a.view(f"u{a.itemsize}").sum(dtype=np.uint32)) for a in (np.asarray(s.data) for s in shards))
    progress_crc = zlib.crc32(json.dumps(progress.to_json()).encode()) if distributed.is_primary_host() else 0
    return sum(distributed.gather_from_hosts((array_sum + progress_crc) % 2**32)) % 2**32
