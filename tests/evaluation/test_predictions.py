import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_flax.core.errors import UserError
from swin_flax.evaluation.analysis import Provenance, evaluate_predictions
from swin_flax.evaluation.outputs import serialize_evaluation
from swin_flax.evaluation.predictions import Column, Predictions, read_predictions, write_predictions
from swin_flax.evaluation.report import select_misclassifications
from swin_flax.evaluation.tables import build_tables

CANONICAL_TABLE = "subject,gender,label,probability\na,male,0,0.25\nb,female,1,0.75\nc,unknown,1,0.5\n"


def read_table_text(tmp_path, text, positive=None):
    (tmp_path / "external.csv").write_bytes(text.encode())
    return read_predictions(tmp_path / "external.csv", positive)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffSubject;Gender;Label;Probability\r\na;M;0;0,25\r\nb;F;1;0,75\r\nc;;1;0,5\r\n;;;\r\n",
        "My results\n\n probability , label ,Sex,subject,\n25%,0.00,Man,a,\n75%,1.00,Female,b,\n5E-01,1.00,n/a,c,\n",
        "subject\tgender\tlabel\tprobability\na\tmale\tFALSE\t.25\nb\tfemale\tTRUE\t.75\nc\t\tTRUE\t.5",
        "subject,gender,label,predicted,probability\na,m,Not Drowsy,0,0.25\nb,f,Drowsy,1,0.75\nc,,drowsy,1,0.5\n",
        "subject,gender,label,probability_drowsy,probability_alert\na,m,1,0.25,0.75\nb,f,0,0.75,0.25\nc,,0,0.5,0.5\n",
        "subject,gender,label,probability_1,probability_0\na,m,0,0.25,0.75\nb,f,1,0.75,0.25\nc,,1,0.5,0.5\n",
        "subject,gender,label,probability_cat\na,m,dog,0.25\nb,f,cat,0.75\nc,,Cat,0.5\n",
    ],
)
def test_read_predictions_accepts_spreadsheet_formats(tmp_path, text):
    actual = read_table_text(tmp_path, text)
    assert actual.labels.tolist() == [0, 1, 1]
    assert actual.probabilities.tolist() == [[0.75, 0.25], [0.25, 0.75], [0.5, 0.5]]
    assert {name: column.to_list() for name, column in actual.columns.items()} == {
        "subject": ["a", "b", "c"],
        "gender": ["male", "female", "unknown"],
    }


def test_read_predictions_applies_positive_class(tmp_path):
    assert read_table_text(tmp_path, CANONICAL_TABLE, positive="0").labels.tolist() == [1, 0, 0]
    actual = read_table_text(tmp_path, "label,probability\ncat,0.9\ndog,0.2\n", positive="Cat")
    assert (actual.class_names, actual.labels.tolist()) == (("dog", "cat"), [1, 0])
    assert read_table_text(tmp_path, "label,probability\nclosed,0.9\n").class_names == ("open", "closed")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("label,probability\n", "no rows"),
        ("label,logit\n1,3\n", "no probability column"),
        ("label,probability\n1,0.5\n0,87\n", "line 3.*not between 0 and 1"),
        ("label,probability\n1,nan\n", "line 2.*not a number"),
        ("label,probability\n1,0.5\n,0.5\n", "line 3.*label is missing"),
        ("label,probability\n0,0.5\n1,0.5\n2,0.5\n", "3 labels"),
        ("label,probability\n1,0.5\n2,0.5\n", "--positive"),
        ("label,probability\n1,0.5\ndrowsy,0.5\n", "mixes"),
        ("label,probability,gender\n1,0.5,0\n", "not a gender"),
        ("label,probability_a,probability_b,probability_c\n0,0.5,0.5,0.5\n", "line 2.*sum to 1.5"),
        ("label,probability_a,probability_b,probability_c\na,1,0,0\n3,1,0,0\n", "line 3.*'3' is invalid"),
    ],
)
def test_read_predictions_names_cause_of_error(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_table_text(tmp_path, text)


@pytest.mark.parametrize(
    "names", [("alert", "low_vigilance", "drowsy"), ("0", "10", "5"), ("1", "2", "3"), ("0", "1", "2")]
)
def test_predictions_file_round_trips_multiclass(tmp_path, names):
    rng = np.random.default_rng(0)
    written = Predictions(
        names, rng.integers(0, 3, 30), rng.dirichlet(np.ones(3), 30), {"source": Column.encode(["=1"] * 30)}
    )
    write_predictions(tmp_path / "predictions.csv", written)
    actual = read_predictions(tmp_path / "predictions.csv")
    assert (actual.class_names, actual.columns["source"].to_list()) == (names, ["=1"] * 30)
    np.testing.assert_array_equal(actual.labels, written.labels)
    np.testing.assert_array_equal(actual.probabilities, written.probabilities)


def test_read_predictions_merges_spellings(tmp_path):
    actual = read_table_text(
        tmp_path, "subject,lighting,label,probability\n007,dim,1,1\n7,Dim,1,1\nAnn,bright,0,0\nann,dim,0,0\n"
    )
    assert actual.columns["subject"].to_list() == ["007", "007", "ann", "ann"]
    assert actual.columns["lighting"].values == ["bright", "dim"]


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("label,probability\n" + "0,0.9\n1,0.1\n" * 20, ["classes_swapped"]),
        ("label,probability\n" + "0,0.9\n1,0.1\n0,0.1\n1,0.9\n" * 20, []),
        ("label,probability_c,probability_b,probability_a\n" + "0,0,0,1\n1,0,1,0\n2,1,0,0\n" * 20, ["classes_swapped"]),
        ("label,probability,subject,gender\n1,1,1,male\n1,1,1,female\n", ["two_genders"]),
    ],
    ids=["inverted", "chance", "reordered", "two genders"],
)
def test_evaluation_reports_swapped_classes_and_conflicting_genders(tmp_path, text, codes):
    notices = evaluate_predictions(read_table_text(tmp_path, text), Provenance()).provenance.notices
    assert [notice.code for notice in notices] == [*codes, "few_subjects"]


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ("1 2 3", "1 2"),
        ("1 2 3", "0 1"),
        ("1.0 2.0 3.0", "1.0 2.0"),
        ("01 02 03", "1 2"),
        ("2 1 0", "2 1"),
        ("1 0 5", "1 0"),
        ("-1 0 1", "-1 0"),
        ("true false", "1 0"),
        ("1 0", "yes no"),
        ("positive negative", "TRUE FALSE"),
    ],
)
def test_read_predictions_matches_labels_to_class_columns(tmp_path, header, labels):
    columns = [f"probability_{name}" for name in header.split()]
    rows = [[label, *map(str, row)] for label, row in zip(labels.split(), np.eye(len(columns)), strict=False)]
    assert read_table_text(tmp_path, "\n".join(map(",".join, [["label", *columns], *rows]))).accuracy == 1


@pytest.mark.parametrize(
    ("text", "positive", "class_names"),
    [
        ("label,probability_alert\nalert,0.9\ndrowsy,0.2", "drowsy", ("alert", "drowsy")),
        ("label,probability_0\n0,0.9\n1,0.2", "1", ("negative", "positive")),
        ("label,probability_alert\n0,0.9\n1,0.2", "0", ("negative", "positive")),
        ("label,probability_cat\ndog,0.1\ndog,0.2", None, ("dog", "cat")),
        ("label,probability\n1.0,0.1\n2.0,0.9", "2.0", ("1", "2")),
        ("y_true,label,y_prob,probability\n0,alert,.1,10%\n1,drowsy,.9,90%", None, ("alert", "drowsy")),
        ("subject,subject_id,label,probability\n1,0,0,0.1\n2,1,1,0.9", None, ("negative", "positive")),
    ],
)
def test_read_predictions_assigns_probability_to_its_class(tmp_path, text, positive, class_names):
    predictions = read_table_text(tmp_path, text, positive)
    assert (predictions.class_names, predictions.accuracy) == (class_names, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y_true,label,probability\n0,0,0.1\n1,0,0.1", "label and y_true"),
        ("y_true,label,probability\n1,0,0.1\n0,TRUE,0.9", "label and y_true"),
        ("Ground truth,label,probability\n0,0,0.1\n1,0,0.1", "label and ground_truth"),
        ("label,probability,y_prob\n0,0.1,0.2", "probability and y_prob"),
        ("label,probability,probability_alert\nalert,0.1,0.9", "probability and probability_alert"),
        ("label,probability,subject,subject_id\n0,0.1,a,1\n0,0.1,a,2", "subject and subject_id"),
        ("label,probability,gender,sex\n0,0.1,m,f\n0,0.1,f,m", "gender and sex"),
        ("label,probability_open\n0,0.1\n1,0.9", "--positive 0 or --positive 1"),
        ("label,probability_cat\ndog,0.1\nfox,0.9", "names none of the labels"),
        ("label,predicted,probability\n0,0,0.9\n1,1,0.8\n0,0,0.6", "confidence in the predicted class"),
    ],
)
def test_read_predictions_rejects_ambiguous_table(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_table_text(tmp_path, text)


def test_read_predictions_merges_subject_ids_as_prepare_does(tmp_path):
    rows = ["P01,cam-1", "P1,cam_1", "Jos\u00e9,Caf\u00e9", "Jose\u0301,cafe\u0301"]
    predictions = read_table_text(tmp_path, "subject,camera,label,probability\n" + "".join(f"{r},1,1\n" for r in rows))
    assert [len(column.values) for column in predictions.columns.values()] == [2, 3]


_CLASSES = ["0", "1", "2", "1.0", "-0", "true", "No", "alert", "drowsy", "cat", "", "1e999", "\u00b2"]
_COLUMNS = ["y_true", "prob", "predicted", "label_class", "subject", "subject_id", "gender", "sex", "source", "frame"]
_CELLS = st.sampled_from([*_CLASSES, "0.5", "50%", "m", "nan", '"']) | st.text(max_size=3)


@st.composite
def generate_table(draw):
    """Mostly valid cells, so that examples reach the code behind the first checks."""
    classes = draw(st.lists(st.sampled_from(_CLASSES), max_size=3, unique=True))
    others = draw(st.lists(st.sampled_from(_COLUMNS), max_size=3, unique=True))
    header = ["label", *([f"probability_{name}" for name in classes] or ["probability"]), *others]
    scores = (
        st.permutations(["1", *["0"] * (len(classes) - 1)]) if len(classes) > 1 else st.tuples(_CELLS | st.just("0.7"))
    )
    labels = st.sampled_from(classes or ["0", "1"]) | st.sampled_from(_CLASSES)
    rows = draw(st.lists(st.tuples(labels, scores, st.tuples(*[_CELLS] * len(others))), min_size=1, max_size=4))
    return "\n".join(map(",".join, [header, *([label, *scores, *cells] for label, scores, cells in rows)]))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(generate_table(), st.none() | st.sampled_from(_CLASSES))
def test_read_predictions_gives_valid_result_or_user_error(tmp_path_factory, text, positive):
    try:
        predictions = read_table_text(tmp_path_factory.getbasetemp(), text, positive)
    except UserError:
        return
    assert predictions.probabilities.shape == (len(predictions), len(predictions.class_names))
    evaluation = evaluate_predictions(predictions, Provenance())
    json.dumps(serialize_evaluation(evaluation), allow_nan=False)
    assert all(table.to_text() for table in build_tables(evaluation))
    assert len(select_misclassifications(predictions)) <= len(predictions)
