"""metrics.jsonl and TensorBoard events, which never hold a step twice."""

import json
import tempfile
from pathlib import Path

from etils import epath
from tensorboardX import SummaryWriter

from swin_flax.core.files import is_local, write_atomically
from swin_flax.weights.metadata import LOG_FILE

EVENTS_DIRECTORY = "tensorboard"


class MetricWriter:
    """Continues after the first `row_count` rows, and drops those that a killed job wrote after its checkpoint.

    Object storage cannot append, so there the files are written to a local directory and `sync` uploads them.
    """

    def __init__(self, workdir: epath.Path, row_count: int) -> None:
        self._workdir = workdir
        self._staging = None if is_local(workdir) else tempfile.TemporaryDirectory()
        self._local_directory = Path(self._staging.name if self._staging else workdir)
        lines = (workdir / LOG_FILE).read_text().splitlines()[:row_count] if (workdir / LOG_FILE).exists() else []
        write_atomically(self._local_directory / LOG_FILE, "".join(f"{line}\n" for line in lines))
        (workdir / EVENTS_DIRECTORY).rmtree(missing_ok=True)
        self._events = SummaryWriter(str(self._local_directory / EVENTS_DIRECTORY), flush_secs=10)
        for line in lines:
            self._add_events(json.loads(line))

    def write(self, row: dict[str, float]) -> None:
        with (self._local_directory / LOG_FILE).open("a") as file:
            file.write(json.dumps(row) + "\n")
        self._add_events(row)

    def sync(self) -> None:
        self._events.flush()
        if self._staging:
            for file in self._local_directory.rglob("*"):
                if file.is_file():
                    write_atomically(self._workdir / file.relative_to(self._local_directory), file.read_bytes())

    def close(self) -> None:
        self._events.close()
        self.sync()
        if self._staging:
            self._staging.cleanup()

    def _add_events(self, row: dict[str, float]) -> None:
        for name in row.keys() - {"step", "epoch"}:
            self._events.add_scalar(name, row[name], row["step"])
