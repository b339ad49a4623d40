"""Parsers of setting values. Each takes a Python value or its command-line string, and raises ValueError."""

import math
import os
import re
from collections.abc import Callable
from typing import Any

Parser = Callable[[Any], Any]

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_string(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected a string")
    if "\0" in os.fspath(value):
        raise ValueError("expected a string without a null character")
    return os.fspath(value)


def parse_path(value: Any) -> str:
    # A shell leaves the tilde of `--flag=~/x` alone, and pathlib would fold the slashes of gs://.
    return os.path.expanduser(parse_string(value))  # noqa: PTH111


def parse_boolean(value: Any) -> bool:
    if str(value).strip().lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[str(value).strip().lower()]


def parse_boolean_or_path(value: Any) -> bool | str:
    return parse_boolean(value) if str(value).strip().lower() in _BOOLEANS else parse_path(value)


def make_choice_parser(*options: str) -> Parser:
    def parse_value(value: Any) -> str:
        if str(value).strip().lower() not in options:
            raise ValueError(f"expected one of {', '.join(options)}")
        return str(value).strip().lower()

    return parse_value


def make_number_parser(minimum: float = 0, below: float = math.inf, *, integral: bool = False) -> Parser:
    expected = (
        f"expected {'an integer' if integral else 'a number'} of at least {minimum:g}"
        + f" and below {below:.10g}" * (below < math.inf)
    )

    def parse_value(value: Any) -> float | int:
        try:
            parsed = float(str(value))
        except ValueError:
            raise ValueError(expected) from None
        if not minimum <= parsed < below or (integral and not parsed.is_integer()):
            raise ValueError(expected)
        return int(parsed) if integral else parsed

    return parse_value


def make_integer_parser(minimum: int = 0, below: float = 10**12) -> Parser:
    return make_number_parser(minimum, below, integral=True)


def make_sequence_parser(parse_item: Parser) -> Parser:
    """Returns a parser of a sequence, also written as `a,b`, `a b` or `('a', 'b')`."""

    def parse_value(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else re.findall(r"""[^\s,;()\[\]'"]+""", str(value))
        if not items:
            raise ValueError("expected at least one value")
        return tuple(parse_item(item) for item in items)

    return parse_value


def parse_image_size(value: Any) -> tuple[int, int]:
    return _parse_height_and_width(value, make_integer_parser(8, 2049))


def parse_zoom(value: Any) -> tuple[float, float]:
    if isinstance(value, str) and "." not in value and re.search(r"\d,\d", value):
        raise ValueError("the comma could be a decimal point, so write one factor as 1.2 and two as 1x2")
    return _parse_height_and_width(value, make_number_parser(1, 4))


def _parse_height_and_width(value: Any, parse_item: Parser) -> tuple[Any, Any]:
    """Parses one value for both axes or one for each, also written as `64x128`."""
    values = make_sequence_parser(parse_item)(value.lower().replace("x", ",") if isinstance(value, str) else value)
    if len(values) > 2:
        raise ValueError("expected one value, or one for the height and one for the width")
    return values[0], values[-1]


def make_keyword_parser(keyword: str | tuple[str, ...], parse_other: Parser) -> Parser:
    keywords = (keyword,) if isinstance(keyword, str) else keyword

    def parse_value(value: Any) -> Any:
        if str(value).strip().lower() in keywords:
            return str(value).strip().lower()
        try:
            return parse_other(value)
        except ValueError as error:
            raise ValueError(f"{error}, or {' or '.join(keywords)}") from None

    return parse_value
