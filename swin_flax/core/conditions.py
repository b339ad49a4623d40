"""The categorical attribute on which a model is conditioned, and its encoding as the model's integer input."""

import dataclasses
import re
import unicodedata
from collections.abc import Mapping

from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import GENDERS, parse_gender

GENDER = "gender"
UNKNOWN = "unknown"
MAX_CONDITION_VALUES = 256
# `none` is absent: it is a value of attributes such as glasses.
_MISSING_VALUES = ("", "?", "na", "n/a", "#n/a", "nan", "null")


def normalize_attribute_name(name: str) -> str:
    return re.sub(r"\s+", "_", unicodedata.normalize("NFC", name).strip().lower())


def normalize_attribute_value(value: object) -> str:
    """Merges the spellings of one value, such as `Dim` and `dim`, or `01` and `1.0`. A missing value is `UNKNOWN`."""
    text = unicodedata.normalize("NFC", str(value)).strip().casefold()
    if integer := re.fullmatch(r"0*(\d+)(?:[.,]0+)?", text):
        return integer[1]
    return UNKNOWN if text in _MISSING_VALUES else text


@dataclasses.dataclass(frozen=True)
class Condition:
    """An attribute and its values in the training split. The model's input is an index into `values`."""

    attribute: str = GENDER
    values: tuple[str, ...] = GENDERS  # Normalized. The last is `UNKNOWN`.

    def read_value(self, gender: str, attributes: Mapping[str, str]) -> str:
        """Returns an example's normalized value, which need not be one of `values`."""
        if self.attribute == GENDER:
            return gender
        matches = (value for name, value in attributes.items() if normalize_attribute_name(name) == self.attribute)
        return normalize_attribute_value(next(matches, UNKNOWN))

    def encode_value(self, value: str) -> int:
        """Returns the index of a normalized value. One that training did not see counts as `UNKNOWN`."""
        return self.values.index(value if value in self.values else UNKNOWN)

    def encode_example(self, gender: str, attributes: Mapping[str, str]) -> int:
        return self.encode_value(self.read_value(gender, attributes))

    def parse_value(self, text: object) -> str:
        """Returns the one of `values` that the user's `text` spells, or raises `UserError`."""
        value = parse_gender(str(text)) if self.attribute == GENDER else normalize_attribute_value(text)
        if value not in self.values:
            raise UserError(
                f"{self.attribute}={text} is not one of the model's values: {format_truncated_list(self.values, 20)}."
            )
        return value
