"""The canonical names of genders, classes, splits and crop types, and parsers for their other spellings."""

import difflib
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from swin_flax.core.errors import UserError

GENDERS = ("male", "female", "unknown")  # A model's gender input is an index into this.
CLASS_PAIRS = (("alert", "drowsy"), ("open", "closed"), ("no_yawn", "yawn"))  # The second is positive.
SPLITS = ("train", "validation", "test")
SINGLE_EYES = ("left_eye", "right_eye")
FACE_CROP_TYPES = ("face", "face_margin", "eyes", *SINGLE_EYES, "mouth")
CROP_TYPES = (*FACE_CROP_TYPES, "eye")  # `eye` is a ready patch of either eye.
FEATURE_STREAM = "features"  # The only input of a temporal model.
MONITOR_SIGNALS = ("right_eye", "left_eye", "yaw", "pitch", "roll", "mouth_opening")  # Columns of frames.csv.
SEATS = ("largest", "left", "right")  # Selects the driver's face. Left and right are those of the image.
COLUMN_ALIASES = {"subject_id": "subject", "sex": "gender"}
_CLASS_VALUE = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)?")


def _normalize_spelling(text: str) -> str:
    return re.sub(r"[\s_./?-]+", "", unicodedata.normalize("NFKC", text).casefold())


def _index_spellings(**names: str) -> dict[str, str]:
    return {
        spelling: name for name, others in names.items() for spelling in (_normalize_spelling(name), *others.split())
    }


_GENDERS = {"": "unknown"} | _index_spellings(male="m man men", female="f w woman women", unknown="u na nan none null")
_SPLITS = _index_spellings(train="training trainset", validation="val valid dev", test="testing testset")
_CLASSES = _index_spellings(
    alert="awake active notdrowsy nondrowsy nodrowsy nonsleepy notsleepy",
    drowsy="sleepy",
    open="opened openeye openeyes eyeopen eyesopen",
    closed="close closedeye closedeyes closeeye closeeyes eyeclosed eyesclosed",
    no_yawn="notyawn nonyawn noyawning notyawning",
    yawn="yawning",
)


def parse_gender(text: str) -> str:
    """Returns one of GENDERS. Numeric codes are refused, because data sets disagree on them."""
    if _normalize_spelling(text) not in _GENDERS:
        raise UserError(f"{text!r} is not a gender. Write male or M, female or F, or unknown.")
    return _GENDERS[_normalize_spelling(text)]


def parse_seat(text: str | None) -> str | None:
    if text is not None and text not in SEATS:
        raise UserError(f"There is no seat called {text!r}. Choose from {', '.join(SEATS)}.")
    return text


def parse_class(text: str) -> str:
    """Returns the canonical name of a known class, and any other name in lower case."""
    return _CLASSES.get(_normalize_spelling(text), text.strip().lower())


def find_split(text: str) -> str | None:
    """Returns the one of SPLITS that `text` spells, or None."""
    return _SPLITS.get(_normalize_spelling(text))


def parse_split(cell: str) -> str | None:
    if cell and not find_split(cell):
        raise UserError(f"{cell!r} is not a split. Write train, validation or test.")
    return find_split(cell)


def validate_class_spellings(names: Collection[str]) -> None:
    """Raises UserError for a name close to a known class, which would turn two classes into three."""
    known = [name for name in names if name in _CLASSES.values()]
    for name in names:
        if name not in known and (matches := difflib.get_close_matches(name, known, cutoff=0.75)):
            raise UserError(
                f"The label {name!r} looks like a misspelling of {matches[0]}. Correct it, or list the "
                f"intended classes, as in --classes {','.join(names)}."
            )


def order_classes(names: Iterable[str], positive: str | None = None) -> tuple[tuple[str, ...], str | None]:
    """Returns the class names in label order, and the positive class. Of two classes, the second is positive.

    Raises:
        UserError: There is one class, `positive` is not a class, or two classes need `positive` and it is None.
    """
    class_names = sorted(set(names))
    positive = None if positive is None else parse_class(positive)
    for pair in CLASS_PAIRS:
        if set(class_names) <= set(pair):
            class_names, positive = list(pair), positive or pair[1]
    listed_names = ", ".join(class_names[:10])
    if len(class_names) < 2:
        raise UserError(f"The data has only the class {listed_names}, and a classifier needs two or more.")
    if positive is not None and positive not in class_names:
        raise UserError(f"--positive {positive} is not one of the classes: {listed_names}.")
    if len(class_names) == 2:
        if positive is None:
            raise UserError(
                f"The classes are {listed_names}. Name the one to detect, as in --positive {class_names[1]}."
            )
        class_names.sort(key=lambda name: name == positive)
    return tuple(class_names), positive


def find_class_value(name: str) -> float | None:
    """Returns the only number in `name`, as in "7", "7,5", "kss7" or "7 - sleepy". None if it has none or several."""
    numbers = _CLASS_VALUE.findall(name)
    return float(numbers[0].replace(",", ".")) if len(numbers) == 1 else None


def order_ordinal_classes(
    names: Iterable[str], known_values: Mapping[str, float] | None = None
) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """Returns the class names by increasing value, and those values.

    Args:
        names: The classes.
        known_values: The values of classes whose names hold no number.

    Raises:
        UserError: There is one class, a class has no value, or two have the same.
    """
    values = {}
    for name in sorted(set(names)):
        if (value := (known_values or {}).get(name, find_class_value(name))) is None:
            raise UserError(
                f"--ordinal orders classes by the number in their names, and {name!r} does not have exactly one. "
                "Correct it, or list the classes from lowest to highest in `prepare --classes`."
            )
        values[name] = float(value)
    class_names = sorted(values, key=values.__getitem__)
    if len(class_names) < 2:
        raise UserError(f"--ordinal needs two or more classes, and the data has only {', '.join(class_names)}.")
    for lower, higher in itertools.pairwise(class_names):
        if values[lower] == values[higher]:
            raise UserError(f"The classes {lower!r} and {higher!r} have the same value. Write them in one way.")
    return tuple(class_names), tuple(values[name] for name in class_names)
