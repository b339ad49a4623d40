"""A paired bootstrap over subjects of the change in accuracy, with pandas and SciPy: `BASELINE_CSV CANDIDATE_CSV`."""

import json
import sys

import pandas as pd
from scipy import stats

if __name__ == "__main__":
    baseline, candidate = map(pd.read_csv, sys.argv[1:])
    merged = baseline.merge(candidate, on=["source", "frame", "subject", "label"], validate="one_to_one")
    baseline_correct, candidate_correct = ((merged[f"probability_{side}"] >= 0.5) == merged["label"] for side in "xy")
    subjects = (candidate_correct.astype(int) - baseline_correct).groupby(merged["subject"]).agg(["sum", "size"])
    samples = subjects["sum"], subjects["size"]
    result = stats.bootstrap(samples, lambda gain, size, axis: gain.sum(axis) / size.sum(axis), paired=True)
    print(
        json.dumps(
            {
                "difference": candidate_correct.mean() - baseline_correct.mean(),
                "interval": list(result.confidence_interval),
            }
        )
    )
