"""Reading an interval table and matching it to its videos, at two sizes."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from input_pipeline.annotations.matching import match_recordings
from input_pipeline.annotations.reader import read_annotations
from swin_flax.core.table_writing import write_table
from tools.benchmarks.harness import Row

INTERVALS_PER_VIDEO = 1000  # About one hour of blinks.


def benchmark_table(video_count: int) -> Row:
    paths = [f"p{index}/drive.mp4" for index in range(video_count)]
    rows = (
        (path, f"{3.6 * index + video / 1000:.3f}", f"{3.6 * index + video / 1000 + 0.3:.3f}", "closed")
        for video, path in enumerate(paths)
        for index in range(INTERVALS_PER_VIDEO)
    )
    with tempfile.TemporaryDirectory() as directory:
        write_table(Path(directory, "labels.csv"), ("path", "start", "end", "label"), rows)
        start = time.process_time()
        recordings = match_recordings(read_annotations(directory), paths, directory)
        seconds = time.process_time() - start
    count = sum(len(recording.intervals) for recording in recordings.values())
    case = f"{count:,} intervals of {video_count} videos, in CPU time"
    return {
        "name": "annotations",
        "case": case,
        "ours": count / seconds,
        "peer": None,
        "speedup": None,
        "unit": "intervals/s",
    }


ROWS: dict[str, Callable[[], list[Row]]] = {"annotations": lambda: [benchmark_table(10), benchmark_table(100)]}
