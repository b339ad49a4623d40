import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_flax.core import tables
from swin_flax.core.errors import UserError
from swin_flax.core.labels import order_classes, parse_class, parse_gender
from swin_flax.core.table_writing import TableWriter
from swin_flax.core.tables import parse_number, parse_table, read_table

PLAIN_TABLE = "subject,gender\n001,male\nZoë,female\n"


def parse_subjects(text):
    return parse_table(text.encode(), "t.csv", ("subject", "gender"), {"sex": "gender"})


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_TABLE.replace(",", ";"),
        PLAIN_TABLE.replace(",", "\t"),
        PLAIN_TABLE.replace(",", " , "),
        PLAIN_TABLE.replace("\n", "\r\n"),
        PLAIN_TABLE.replace("\n", "\r"),
        PLAIN_TABLE.replace("\n", ",,\n"),
        PLAIN_TABLE.replace("\n", "\n\n,\n"),
        PLAIN_TABLE.replace("subject,gender", '"Subject ", SEX'),
        "\ufeff" + PLAIN_TABLE.rstrip(),
        'Drivers, "spring; 2026\n\n' + PLAIN_TABLE,
        "sep=;\n" + PLAIN_TABLE.replace(",", ";"),
        PLAIN_TABLE.replace("male\nZ", "male\nsubject,gender\nZ"),
    ],
)
def test_parse_table_accepts_spreadsheet_variants(text):
    assert parse_subjects(text).columns == {"subject": ["001", "Zoë"], "gender": ["male", "female"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It is empty"),
        ("name,age\n1,2\n", "needs a header row with the columns subject, gender"),
        ("subject,gender\n", "no rows"),
        ("subject,gender,Gender\n1,m,f\n", "two columns are called gender"),
        ("title\nsubject,gender\n1,m\nDoe, J,f\n", "line 4: more cells than columns"),
        ('subject,gender\n1,"m\n2,f\n3,m\n', "unclosed quote"),
    ],
)
def test_parse_table_rejects_malformed_table(text, message):
    with pytest.raises(UserError, match=message):
        parse_subjects(text)


def test_read_table_rejects_other_encodings_and_oversized_files(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_bytes(PLAIN_TABLE.encode("utf-16"))
    with pytest.raises(UserError, match="CSV UTF-8"):
        read_table(tmp_path / "t.csv", ["subject"])
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 10)
    with pytest.raises(UserError, match="the limit for a table"):
        read_table(tmp_path / "t.csv", ["subject"])


def test_table_parse_reports_line_of_invalid_cell():
    with pytest.raises(UserError, match=r"t\.csv, line 5: in column gender, '1' is not a gender"):
        parse_subjects("\nsubject,gender\na,M\n\nb,1\n").parse("gender", parse_gender)


def test_parse_number_accepts_commas_and_percentages():
    assert [parse_number(cell) for cell in ("0.25", "0,25", "25%", "2.5E-01", "25,0 %")] == [0.25] * 5
    for cell in ("", "nan", "inf", "1,234.5", "#N/A"):
        with pytest.raises(UserError, match="not a number"):
            parse_number(cell)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text('=+-@;,"a1é \t', min_size=1).map(lambda text: text.strip() or "x"), min_size=1, max_size=4))
def test_table_writer_escapes_formulas_and_round_trips(cells):
    file = io.StringIO()
    writer = TableWriter(file, ["text", "number"])
    for cell in cells:
        writer.write([cell, -1.5])
    rows = list(csv.reader(io.StringIO(file.getvalue())))[1:]
    assert all(text[0] not in "=+-@" and number == "-1.5" for text, number in rows)
    assert parse_table(file.getvalue().encode(), "t.csv", ["text"]).columns["text"] == cells


CELLS = st.text(',"a1é \n', max_size=4)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.lists(CELLS, max_size=7), max_size=12), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_parse_table_matches_csv_writer_in_cells_and_lines(rows, newline, is_rectangular):
    file, expected_rows, expected_lines = io.StringIO(), [], []
    for row in [list("tuvwxyz"), ["first"], *rows]:
        padded = row + [""] * (7 - len(row))
        csv.writer(file, lineterminator=newline).writerow(padded if is_rectangular else row)
        if "".join(row).strip():
            expected_rows.append([cell.strip() for cell in padded])
            expected_lines.append(file.getvalue().count("\n"))
    table = parse_table(file.getvalue().encode(), "t.csv", ["t"])
    assert [list(row) for row in zip(*table.columns.values(), strict=True)] == expected_rows[1:]
    errors = [str(table.make_error(row, "x")) for row in range(len(table))]
    assert errors == [f"t.csv, line {line}: x" for line in expected_lines[1:]]


@pytest.mark.parametrize("cell", ["0.5", "+.5", "5e-1", "0,5", "50%"])
def test_parse_numbers_matches_parse_number(cell):
    assert parse_table(f"a;b\n1;0.1\n2;{cell}\n".encode(), "t.csv", ["a"]).parse_numbers("b").tolist() == [0.1, 0.5]


@pytest.mark.parametrize("cell", ["", "nan", "-inf", "1e999", "0x1"])
def test_parse_numbers_reports_first_invalid_line(cell):
    with pytest.raises(UserError, match=r"line 3: in column b, .* is not a number"):
        parse_table(f"a,b\n1,0.1\n2,{cell}\n3,0.1\n".encode(), "t.csv", ["a"]).parse_numbers("b")


def test_label_parsers_normalize_spellings():
    assert [parse_gender(text) for text in ("M", " Female", "MAN", "", "N/A")] == [
        *("male", "female", "male", "unknown", "unknown")
    ]
    spellings = {"Non Drowsy": "alert", "Closed_Eyes": "closed", "no-yawn": "no_yawn", "Phone ": "phone"}
    assert {text: parse_class(text) for text in spellings} == spellings


def test_order_classes_puts_positive_class_second():
    assert order_classes(["closed", "open"]) == (("open", "closed"), "closed")
    assert order_classes(["drowsy"]) == (("alert", "drowsy"), "drowsy")
    assert order_classes(["a", "b"], "A") == (("b", "a"), "a")
    assert order_classes(["c", "a", "b"]) == (("a", "b", "c"), None)
    for names, positive in ((["0", "1"], None), (["open", "closed"], "shut"), (["cat"], None)):
        with pytest.raises(UserError):
            order_classes(names, positive)
