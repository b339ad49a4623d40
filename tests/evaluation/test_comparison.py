import dataclasses
import json

import numpy as np
import pytest
from scipy import stats

from input_pipeline.preparation.pipeline import prepare_synthetic
from swin_flax import compare as command
from swin_flax import train
from swin_flax.core.errors import UserError
from swin_flax.evaluation.comparison import compare_runs
from swin_flax.evaluation.predictions import Column, write_predictions


def drop_gender(runs):
    return [dataclasses.replace(run, columns={"subject": run.columns["subject"]}) for run in runs]


def run_compare(directory, baseline, candidate):
    flags = []
    for side, runs in (("baseline", baseline), ("candidate", candidate)):
        flags.append(f"--{side}")
        for index, run in enumerate(runs):
            write_predictions(directory / f"{side}{index}" / "eval" / "predictions.csv", run)
            flags.append(str(directory / f"{side}{index}"))
    command.main([*flags, "--output", str(directory / "out")])
    return json.loads((directory / "out" / "comparison.json").read_text())


def test_compare_runs_equals_paired_t_test(make_population):
    runs = drop_gender(
        make_population(1.0, frames=400).sample_runs(np.random.default_rng(0), 4, 4, (0, 0.2), gain_std=0.3)
    )
    before, after = ((run.predicted_labels == run.labels).reshape(8, -1).mean(axis=1) for run in runs)
    expected, actual = stats.ttest_rel(after, before), compare_runs(runs[:1], runs[1:]).overall["accuracy"]
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.difference.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize(("seed_std", "gain_std", "seeds"), [(0, 0.3, 1), (0.3, 0.05, 3)])
def test_compare_runs_controls_false_positive_rate(make_population, seed_std, gain_std, seeds):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(150):
        gains = seed_std * rng.normal(size=2 * seeds)
        runs = drop_gender(make_population(1.0).sample_runs(rng, 4, 4, gains, gain_std))
        verdicts.append(compare_runs(runs[:seeds], runs[seeds:]).verdict)
    assert verdicts.count("no_clear_difference") >= 0.92 * len(verdicts)


def test_compare_detects_gain_in_any_row_order(make_population, tmp_path, capsys):
    rng = np.random.default_rng(0)
    runs = make_population(0.8).sample_runs(rng, 6, 6, (0, 0.02, -0.02, 0.5, 0.52, 0.48), gain_std=0.05)
    runs[0].columns["source"] = Column.encode(map(str, range(len(runs[0]))))
    shuffled = [run.select_rows(rng.permutation(len(run))) for run in runs]
    result = run_compare(tmp_path, shuffled[:3], shuffled[3:])
    accuracies = [(run.predicted_labels == run.labels).mean() for run in runs]
    assert result["verdict"] == "better" and "The candidate is better" in capsys.readouterr().out
    assert result["metrics"]["accuracy"]["difference"] == pytest.approx(
        np.mean(accuracies[3:]) - np.mean(accuracies[:3])
    )
    assert result["accuracy_by_gender"]["female"]["interval"][0] > 0 and not result["notices"]
    assert (tmp_path / "out" / "comparison.tex").exists()
    assert run_compare(tmp_path, runs[3:], runs[:3])["verdict"] == "worse"


def test_compare_reports_no_difference_for_identical_runs(make_population, tmp_path):
    runs = make_population().sample_runs(np.random.default_rng(0), 6, 6)
    result = run_compare(tmp_path, runs, runs)
    assert (result["verdict"], result["metrics"]["accuracy"]["p_value"]) == ("no_clear_difference", 1)
    assert [notice["kind"] for notice in result["notices"]] == ["one_seed"]


def test_compare_runs_bounds_variance_by_independent_examples(make_binary_predictions):
    subjects = [name for name in "abc" for _ in range(50)]
    before, after = (
        make_binary_predictions([1] * 150, ([first] + [0.9] * 49) * 3, subject=subjects) for first in (0.1, 0.9)
    )
    assert compare_runs([before], [after]).verdict == "no_clear_difference"


def test_compare_is_undecidable_with_two_subjects(make_population, tmp_path):
    runs = make_population(0.5).sample_runs(np.random.default_rng(0), 1, 1, (0, 2))
    result = run_compare(tmp_path, runs[:1], runs[1:])
    assert result["verdict"] == "undecidable" and "too few subjects" in result["summary"]


def test_compare_rejects_unpaired_or_duplicate_runs(make_binary_predictions, tmp_path):
    first = make_binary_predictions([0, 1, 1], [0.2, 0.7, 0.9], source="abc")
    for baseline, other, message in [
        ([first], make_binary_predictions([0, 1], [0.2, 0.7], source="ab"), "3 examples and the other 2"),
        ([first], make_binary_predictions([0, 1, 1], [0.2, 0.7, 0.9], source="abd"), "different examples"),
        ([first], make_binary_predictions([1, 0, 1], [0.2, 0.7, 0.9], source="abc"), "different labels"),
        ([first, first], first, "the same predictions"),
    ]:
        with pytest.raises(UserError, match=message):
            run_compare(tmp_path, baseline, [other])
    with pytest.raises(UserError, match="No predictions at"):
        command.main(["--baseline", str(tmp_path), "--candidate", str(tmp_path), "--output", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_compare_pairs_ids_without_leading_zeros(make_binary_predictions, tmp_path):
    labels, probabilities = [0, 1, 1], [0.2, 0.7, 0.4]
    actual = make_binary_predictions(labels, probabilities, subject=["002", "010", "001"], frame=["5", "5", "10"])
    saved = make_binary_predictions(labels, probabilities, subject=["2", "10", "1"], frame=["5.0", "5.0", "10.0"])
    assert run_compare(tmp_path, [actual], [saved])["metrics"]["accuracy"]["difference"] == 0


@pytest.mark.slow
def test_compare_detects_planted_gain_but_not_shuffled_control(make_train_flags, tmp_path):
    prepare_synthetic(tmp_path / "data", examples=3000, subjects=120)
    variants = {"none": {"model.conditioning": "none"}, "film": {}, "shuffled": {"data.shuffle_gender": True}}
    runs = {name: [str(tmp_path / f"{name}{seed}") for seed in range(3)] for name in variants}
    for name, settings in variants.items():
        for seed, workdir in enumerate(runs[name]):
            train.main(
                make_train_flags(workdir, settings | {"data.dir": tmp_path / "data", "seed": seed, "train.epochs": 3})
            )
    results = {}
    for name in ("film", "shuffled"):
        command.main(["--baseline", *runs["none"], "--candidate", *runs[name], "--output", str(tmp_path / name)])
        results[name] = json.loads((tmp_path / name / "comparison.json").read_text())
    assert results["film"]["metrics"]["accuracy"]["interval"][0] > 0.05
    assert results["shuffled"]["verdict"] == "no_clear_difference"
    assert results["film"]["notices"][0]["kind"] == "synthetic"


def test_compare_warns_about_inverted_probabilities(make_binary_predictions, tmp_path):
    runs = [make_binary_predictions([0, 1] * 20, scores * 20) for scores in ([0.1, 0.9], [0.9, 0.1])]
    notice = run_compare(tmp_path, runs[:1], runs[1:])["notices"][0]
    assert notice["kind"] == "classes_swapped" and "candidate0" in notice["text"]
