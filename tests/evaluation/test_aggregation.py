import json

import pytest

from swin_flax import compare, evaluate
from swin_flax.core.errors import UserError


def write_windows(path, copy_count, last_label=1):
    rows = [
        f"drive{label}.mp4,s{subject},{frame},{label},{probability}"
        for subject in range(6)
        for label in (0, 1)
        for frame, probability in enumerate([0.4, 0.4, 0.9 if label or subject < 2 else 0.1] * copy_count)
    ]
    path.write_text("\n".join(["source,subject,frame,label,probability", *rows, f"drive1.mp4,s5,999,{last_label},0.6"]))
    return str(path)


def test_evaluate_aggregate_scores_each_recording_once(tmp_path):
    results = []
    for copy_count in (1, 20):
        path, output = write_windows(tmp_path / f"{copy_count}.csv", copy_count), tmp_path / str(copy_count)
        evaluate.main(["--predictions", path, "--aggregate", "source", "--output", str(output)])
        results.append(json.loads((output / "metrics.json").read_text()))
    assert (results[0]["examples"], results[0]["subjects"], results[0]["accuracy"]) == (12, 6, pytest.approx(10 / 12))
    assert results[0]["intervals"]["accuracy"] == results[1]["intervals"]["accuracy"]
    sides = ["--baseline", str(tmp_path / "1.csv"), "--candidate", str(tmp_path / "20.csv")]
    compare.main([*sides, "--aggregate", "source", "--output", str(tmp_path / "comparison")])
    assert (tmp_path / "comparison/comparison.json").exists()


def test_evaluate_aggregate_rejects_recording_with_two_labels(tmp_path):
    path = write_windows(tmp_path / "mixed.csv", 1, last_label=0)
    with pytest.raises(UserError, match=r"drive1\.mp4 has both"):
        evaluate.main(["--predictions", path, "--aggregate", "source", "--output", str(tmp_path / "out")])
