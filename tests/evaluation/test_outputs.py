import csv
import html.parser
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from swin_flax import compare, evaluate
from swin_flax.core.errors import UserError
from swin_flax.core.locks import lock_directory
from swin_flax.evaluation.analysis import Notice, Provenance, evaluate_predictions
from swin_flax.evaluation.outputs import read_results, write_results
from swin_flax.evaluation.predictions import Column, Predictions

CANONICAL_TABLE = "subject,gender,label,probability\na,male,0,0.25\nb,female,1,0.75\nc,unknown,1,0.5\n"
LEAKED = Provenance("model", "mrl", "test", notices=(Notice("seen_subjects", "warning", "Leak", "Subjects leak."),))


def run_evaluate(input_file, output_directory, *flags):
    evaluate.main([f"--predictions={input_file}", f"--output={output_directory}", *flags])


def run_compare(baseline, candidate, output_directory, *flags):
    compare.main([f"--baseline={baseline}", f"--candidate={candidate}", f"--output={output_directory}", *flags])
    return json.loads((output_directory / "comparison.json").read_text())


@pytest.fixture
def model_results(make_binary_predictions, tmp_path):
    """An output directory as `evaluate --model` writes it, with the labels of CANONICAL_TABLE."""
    predictions = make_binary_predictions([0, 1, 1], [0.1, 0.9, 0.8], subject="abc")
    write_results(tmp_path / "results", evaluate_predictions(predictions, LEAKED), None)
    (tmp_path / "external.csv").write_text(CANONICAL_TABLE)
    return tmp_path / "results"


class ReportParser(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_evaluate_escapes_names_in_every_output(tmp_path, capsys):
    subjects = ["<script>alert(1)</script>", "=1+1", r"[a]\input{x} & 5%_$", "{{ 7 * 7 }}\x1b[2J", "李"]
    with (tmp_path / "external.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["source", "subject", "../<u>x", "label", "probability_<i>$a", "probability_=b$", "probability_李"]
        )
        writer.writerows(
            [f"<video>{name}", name, name, index % 3, 0.2, 0.3, 0.5] for index, name in enumerate(subjects)
        )
    output_directory = tmp_path / "out"
    evaluate.main(["--predictions", str(tmp_path / "external.csv"), "--output", str(output_directory)])
    page = ReportParser((output_directory / "report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "u", "i", "video", "link"}
    assert all(name in page.text for name in subjects)
    assert page.urls and all(url.startswith("data:") for url in page.urls)
    with (output_directory / "tables" / "by_subject.csv").open(encoding="utf-8") as file:
        assert {row[0] for row in csv.reader(file)} == {"Subject", "'=1+1", *subjects} - {"=1+1"}
    assert r"{[}a{]}\textbackslash{}input\{x\} \& 5\%\_\$ &" in (
        output_directory / "tables" / "by_subject.tex"
    ).read_text("utf-8")
    written = {path.relative_to(output_directory).as_posix() for path in output_directory.rglob("*.*")}
    assert (
        written == set(json.loads((output_directory / "metrics.json").read_bytes())["files"])
        and "\x1b" not in capsys.readouterr().out
    )


def test_evaluate_replaces_only_earlier_results(tmp_path):
    input_file = tmp_path / "predictions.csv"
    input_file.write_text(CANONICAL_TABLE)
    command = ["--predictions", str(input_file), "--output", str(tmp_path)]
    evaluate.main(command)
    (tmp_path / "tables" / "mine.csv").write_text("mine")
    input_file.write_text("label,probability\n1,0.9\n")
    evaluate.main(command)
    assert json.loads((tmp_path / "metrics.json").read_text())["examples"] == 1
    assert not (tmp_path / "tables" / "by_subject.csv").exists() and (tmp_path / "tables" / "mine.csv").exists()
    (tmp_path / "metrics.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match=r"metrics\.json exists"):
        evaluate.main(command)
    assert input_file.read_text() == "label,probability\n1,0.9\n"


def test_evaluate_does_not_reuse_earlier_positive_class(tmp_path):
    (tmp_path / "predictions.csv").write_text("label,probability\nopen,0.1\nclosed,0.9\n")
    for flags, positive in ((["--positive", "open"], "open"), ([], "closed")):
        evaluate.main(["--predictions", str(tmp_path / "predictions.csv"), "--output", str(tmp_path), *flags])
        assert json.loads((tmp_path / "metrics.json").read_text())["positive_class"] == positive


def test_evaluate_deletes_stale_predictions(model_results, tmp_path):
    run_evaluate(tmp_path / "external.csv", model_results)
    assert not (model_results / "predictions.csv").exists()
    with pytest.raises(UserError, match="give that CSV file"):
        run_compare(tmp_path / "external.csv", model_results, tmp_path / "comparison")


@pytest.mark.parametrize(("is_edited", "is_input"), [(False, True), (True, True), (True, False)])
def test_evaluate_keeps_predictions_that_are_edited_or_are_its_input(model_results, tmp_path, is_edited, is_input):
    file = model_results / "predictions.csv"
    content = file.read_text().replace("0.9", "0.3" if is_edited else "0.9")
    file.write_text(content)
    for _ in range(2):
        run_evaluate(file if is_input else tmp_path / "external.csv", model_results)
        assert file.read_text() == content
    if is_input:
        assert run_compare(file, model_results, tmp_path / "comparison")["metrics"]["brier"]["difference"] == 0
    else:
        with pytest.raises(UserError, match="stale or damaged"):
            run_compare(file, model_results, tmp_path / "comparison")


@pytest.mark.parametrize("name", ["predictions.csv", "metrics.json"])
def test_compare_rejects_truncated_result(model_results, tmp_path, name):
    lines = (model_results / name).read_text().splitlines(keepends=True)
    (model_results / name).write_text("".join(lines[:-1]))
    with pytest.raises(UserError, match="stale or damaged"):
        run_compare(model_results, model_results, tmp_path / "comparison")
    run_compare(*[model_results / "predictions.csv"] * 2, tmp_path / "comparison")


def test_positive_flag_applies_only_to_external_files(model_results, tmp_path):
    (tmp_path / "named.csv").write_text("subject,label,probability\na,dog,0.2\nb,cat,0.7\nc,cat,0.3\n")
    result = run_compare(model_results, tmp_path / "named.csv", tmp_path / "comparison", "--positive=cat")
    assert result["metrics"]["accuracy"]["difference"] == pytest.approx(-1 / 3)
    assert result["notices"][0]["kind"] == "seen_subjects"
    with pytest.raises(UserError, match="--positive 0 does not apply"):
        run_evaluate(model_results / "predictions.csv", tmp_path / "flipped", "--positive=0")


def test_read_results_reads_numeric_classes_with_and_without_metrics_file(tmp_path):
    labels = np.array([1, 2, 2])  # As class names, these would also be valid.
    predictions = Predictions(("1", "2", "3"), labels, np.eye(3)[labels], {"subject": Column.encode("abc")})
    write_results(tmp_path / "results", evaluate_predictions(predictions, LEAKED), None)
    copy = tmp_path / "copy.csv"
    shutil.copy(tmp_path / "results/predictions.csv", copy)
    assert [read_results(path)[0].accuracy for path in (tmp_path / "results", copy)] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "size_limit"),
    [(["evaluate", "--predictions=a.csv"], 20_000), (["compare", "--baseline=a.csv", "--candidate=a.csv"], 2_500)],
    ids=["evaluate", "compare"],
)
def test_command_succeeds_on_retry_after_failed_write(tmp_path, monkeypatch, arguments, size_limit):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(CANONICAL_TABLE)
    code = (
        f"import resource, swin_flax.__main__; resource.setrlimit({resource.RLIMIT_FSIZE}, ({size_limit},) * 2); "
        "swin_flax.__main__.main()"
    )
    failed = subprocess.run([sys.executable, "-B", "-c", code, *arguments, "--output=out"], capture_output=True)
    assert failed.returncode == 2 and b"File too large" in failed.stderr
    {"evaluate": evaluate, "compare": compare}[arguments[0]].main([*arguments[1:], "--output=out"])
    (index_file,) = (tmp_path / "out").glob("*.json")
    files = {path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file()}
    assert files == set(json.loads(index_file.read_text())["files"])


def test_commands_reject_locked_output_directory(model_results, tmp_path):
    with lock_directory(tmp_path / "locked"):
        with pytest.raises(UserError, match="Another process"):
            run_evaluate(tmp_path / "external.csv", tmp_path / "locked")
        with pytest.raises(UserError, match="Another process"):
            run_compare(model_results, model_results, tmp_path / "locked")
    assert not list((tmp_path / "locked").iterdir())
