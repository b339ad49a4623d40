"""Protects the monitor's output files from overwrites and concurrent writers, and lets a failed run be repeated."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from swin_flax.core.errors import UserError

STDOUT_PATH = Path("-")

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def claim_output_files(paths: Sequence[Path], source: str, overwrite: bool) -> Iterator[None]:
    """Locks each output, and keeps a `.NAME.incomplete` marker next to it until the block exits without an error.

    An existing file with a marker is from a run that failed. It is renamed and not replaced, because a live recording
    cannot be repeated. Devices and pipes are not locked.

    Raises:
        UserError: A path is `source`, another output or a directory; another process writes it; or it exists without
            a marker and `overwrite` is false.
    """
    roles = {Path(source).resolve(): "the video being read"}
    for path in paths:
        if path.resolve() in roles:
            raise UserError(f"{path} is also {roles[path.resolve()]}. Give each output a separate file.")
        roles[path.resolve()] = "another output"
        if path.is_dir():
            raise UserError(f"{path} is a directory. Name a file.")
    files = [path for path in paths if path != STDOUT_PATH and (path.is_file() or not path.exists())]
    markers = {path: path.resolve().with_name(f".{path.resolve().name}.incomplete") for path in files}
    with contextlib.ExitStack() as stack:
        for path in files:
            from swin_flax.core.locks import lock_path  # A run without outputs saves the 40 ms of importing filelock.

            stack.enter_context(lock_path(path))
        existing = [] if overwrite else [path for path in files if path.is_file() and path.stat().st_size]
        for path in existing:
            if not markers[path].exists():
                raise UserError(f"{path} exists. Name another file, or add --overwrite to replace it.")
        for path in map(Path.resolve, existing):
            backups = (path.with_stem(f"{path.stem}.incomplete-{index}") for index in itertools.count(1))
            backup = path.rename(next(backup for backup in backups if not backup.exists()))
            logger.info("Moved the output of a run that failed to %s.", backup)
        for marker in markers.values():
            marker.touch()
        yield
        for marker in markers.values():
            marker.unlink(missing_ok=True)
