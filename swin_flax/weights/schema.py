"""Checks the fields of stored JSON, so that a damaged or edited file gives a message that names the field."""

from collections.abc import Callable, Mapping
from typing import Any

from swin_flax.core.errors import UserError

Predicate = Callable[[Any], bool]
# Each stored key, with the attribute that holds its value and a test of that value. Only the attribute can be renamed.
Schema = Mapping[str, tuple[str, Predicate]]


def write_fields(instance: object, schema: Schema) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for key, (attribute, _) in schema.items()}


def read_fields(stored: Mapping[str, Any], schema: Schema, source: object) -> dict[str, Any]:
    """Returns the value of each attribute, with tuples for lists.

    Raises:
        UserError: A key is missing, or its value is invalid. The message names `source`.
    """
    for key, (_, is_valid) in schema.items():
        if key not in stored or not is_valid(stored[key]):
            problem = f"{key}={stored[key]!r:.100} is invalid" if key in stored else f"{key} is missing"
            raise UserError(f"{source} is damaged: {problem}. Copy it again.")
    return {name: tuple(v) if isinstance(v := stored[key], list) else v for key, (name, _) in schema.items()}


def is_string(value: Any) -> bool:
    return isinstance(value, str)


def is_one_of(*choices: Any) -> Predicate:
    return lambda value: value in choices


def is_number(minimum: float, maximum: float, number_type: Any = int | float) -> Predicate:
    return lambda value: isinstance(value, number_type) and not isinstance(value, bool) and minimum <= value <= maximum


def is_list(is_item: Predicate, length: int | None = None) -> Predicate:
    return lambda value: isinstance(value, list | tuple) and length in (None, len(value)) and all(map(is_item, value))


def is_mapping(value_predicates: Mapping[str, Predicate]) -> Predicate:
    """Accepts an object with any subset of the keys of `value_predicates`."""
    return lambda value: (
        isinstance(value, dict)
        and all(key in value_predicates and value_predicates[key](item) for key, item in value.items())
    )


is_image_size = is_list(is_number(1, 8192, int), length=2)
