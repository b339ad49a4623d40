import pytest

from input_pipeline.annotations.times import TimeParser
from swin_flax.core.errors import UserError

SPELLINGS = {
    65.5: ["65.5", "65,5", "6.55E+01", "1:05.5", "01:05,500", "0:01:05.50", "65.5 s", "1m 5.5s", "PT00H01M05.5S"],
    65: ["1:05", "12:01:05 AM", "1899-12-30 00:01:05", "1/0/1900 0:01:05", "30.12.1899 00:01:05", "0 days 00:01:05"],
    4525.5: ["75:25.5", "1:15:25.5", "1:15:25.5 AM", "4,525.5", "4.525,50", "4\N{NO-BREAK SPACE}525,5", "4'525.5"],
    0.125: ["0,125", "0.125", ".125"],
}


@pytest.mark.parametrize(("expected", "cell"), [(time, cell) for time in SPELLINGS for cell in SPELLINGS[time]])
def test_parse_time_reads_spreadsheet_spellings(expected, cell):
    assert TimeParser([cell], ",").parse_time(cell) == expected


@pytest.mark.parametrize(
    "cell",
    ["1:5", "1:75", "1:75:00", "0:00:05:12", "1:30 AM", "2:00:05 PM", "05.Aug", "2024-05-02 10:00:00", "5%", "s"],
)
def test_parse_time_rejects_ambiguous_text(cell):
    with pytest.raises(UserError, match="is not a time"):
        TimeParser([cell], ",").parse_time(cell)


@pytest.mark.parametrize(
    ("cell", "other_cell", "delimiter", "is_decimal"),
    [
        ("1,250", "7", ";", True),
        ("1,250", "0,5", ",", True),
        ("1,250", "7", ",", False),
        ("1,250", "0.5", ";", False),
        ("1.250", "7", ",", True),
        ("1.250", "0,5", ";", False),
    ],
)
def test_parse_time_takes_decimal_separator_from_table(cell, other_cell, delimiter, is_decimal):
    parser = TimeParser([cell, other_cell], delimiter)
    if is_decimal:
        assert parser.parse_time(cell) == 1.25
    else:
        with pytest.raises(UserError, match=r"ambiguous.*Write 1250 or 1\.2500"):
            parser.parse_time(cell)
