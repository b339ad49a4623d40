"""Feature tables for the tests of sequences."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

WINDOW = 12
TEMPORAL_SETTINGS = {
    "data.window": WINDOW,
    "data.stride": 2,
    "model.temporal_dim": 16,
    "model.temporal_depth": 1,
    "optimizer.learning_rate": 0.01,
    "train.epochs": 2,
    "train.steps_per_epoch": 75,
    "train.report": False,
}


def build_order_rows(subject_count=15, row_count=60, seed=0):
    """Noisy sawtooth waves that rise when alert and fall when drowsy. Each window has the same values in both."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(subject_count):
        for label, direction in (("alert", 1), ("drowsy", -1)):
            phase = rng.integers(6)
            rows += [
                {
                    "source": f"s{subject:02}_{label}",
                    "subject": f"s{subject:02}",
                    "gender": ("male", "female")[subject % 2],
                    "frame": frame,
                    "label": label,
                    "wave": round((phase + direction * frame) % 6 + rng.normal(0, 0.3), 3),
                    "noise": round(rng.normal(), 3),
                }
                for frame in range(row_count)
            ]
    return rows


def write_rows(path, rows):
    (pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(pa.Table.from_pylist(rows), path)
    return path
