"""The result of a reader: labelled files with their subjects, splits and attributes."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from input_pipeline.annotations.labeling import IntervalLabels
from input_pipeline.faces.face import Face
from input_pipeline.media.file_types import is_video
from input_pipeline.media.pixels import Image
from swin_flax.core.errors import UserError
from swin_flax.core.labels import CROP_TYPES, find_split, parse_class, parse_gender

INTEGER_ID = re.compile(r"0*(\d+)(?:[.,]0+)?")
_LETTER = r"[^\W\d_]"
_ID_PADDING = re.compile(rf"(?<={_LETTER})[\s_.-]+(?=\d)|(?<=\d)[\s_-]+(?={_LETTER})|(?<!\d)(?<!\d[.,])0+(?=\d)")


@functools.lru_cache(maxsize=2**16)
def normalize_subject_id(subject: str) -> str:
    """Returns one key for all spellings of an id: 007, 7 and 7.0; P01, p1 and P-1; every Unicode form of a name."""
    text = unicodedata.normalize("NFKC", subject).casefold()
    text = "".join(character for character in text if unicodedata.category(character) != "Cf").strip()
    if number := INTEGER_ID.fullmatch(text):
        return number[1]
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", _ID_PADDING.sub("", text))


@dataclasses.dataclass(frozen=True)
class PerFrame:
    """A value for each frame of a video: one ASCII digit per frame, which indexes `names`."""

    digits: bytes
    names: tuple[str, ...]
    path: str

    def __getitem__(self, frame: int) -> str:
        return self.names[self.digits[frame] - ord("0")]


@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    """One image or video."""

    path: str  # Inside the source, with forward slashes.
    label: str | PerFrame | IntervalLabels
    subject: str = ""
    gender: str = "unknown"
    split: str | None = None  # The source's own split.
    attributes: Mapping[str, str | PerFrame] = dataclasses.field(default_factory=dict)
    frame: int = 0  # For an image taken from a video.
    is_subject_inferred: bool = False  # True if `subject` was derived from `path` or `attributes`.

    @property
    def is_video(self) -> bool:
        return is_video(self.path)

    @property
    def classes(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label.names

    def get_label(self, frame: int, time: float | None = None) -> str | None:
        """Returns None for a frame without a label. `IntervalLabels` need the frame's `time`."""
        if isinstance(self.label, str):
            return self.label
        if isinstance(self.label, IntervalLabels):
            return self.label.find_label(frame, time)[0]
        return self.label[frame] if frame < len(self.label.digits) else None

    def get_attributes(self, frame: int, time: float | None = None) -> dict[str, str]:
        annotated = self.label.find_label(frame, time)[1] if isinstance(self.label, IntervalLabels) else {}
        return dict(annotated) | {
            name: value if isinstance(value, str) else value[min(frame, len(value.digits) - 1)]
            for name, value in self.attributes.items()
        }


@dataclasses.dataclass(frozen=True)
class Dataset:
    items: list[Item]
    cropped: str | None = None  # The crop type, if the images are crops already.
    subject_splits: Mapping[str, str] = dataclasses.field(default_factory=dict)  # A default split. Absent: train.
    subject_folds: Mapping[str, int] = dataclasses.field(default_factory=dict)  # The source's own folds, from 0.
    classes: tuple[str, ...] = ()  # The classes kept by default, if not all.
    root: str | None = None  # The directory that `Item.path` is relative to, if not the source itself.
    ignored: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Reasons; other unused files get a default.
    warnings: tuple[str, ...] = ()
    leak_warnings: tuple[str, ...] = ()  # Reasons why the split may leak.
    subject_attributes: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)  # From --subjects.
    draw: Callable[[Item], tuple[Image, Face | None]] | None = None  # Generates the images, if there are no files.
    class_values: Mapping[str, float] = dataclasses.field(default_factory=dict)  # For --ordinal, if names lack them.


def normalize_dataset(dataset: Any, has_source: bool) -> Dataset:
    """Validates what a plugin's reader returned, and gives classes, genders and splits their canonical names."""
    if not isinstance(dataset, Dataset):
        raise UserError(f"it returned a {type(dataset).__name__}")
    if dataset.cropped not in (None, *CROP_TYPES):
        raise UserError(f"cropped={dataset.cropped!r} is not one of {', '.join(CROP_TYPES)}")
    if not (has_source or dataset.draw):
        raise UserError("it has no source parameter, and its Dataset has no draw function")
    items: dict[str, Item] = {}
    for item in dataset.items:
        if not isinstance(item, Item):
            raise UserError(f"its items include {item!r:.100}, which is not an Item")
        texts = {"path": item.path, "subject": item.subject, "gender": item.gender}
        for field, value in ({**item.attributes, "label": item.label} | texts).items():
            if not isinstance(value, str if field in texts else (str, PerFrame, IntervalLabels)):
                raise UserError(f"the {field} of {item.path} is {value!r:.100}, which is not a string")
        if item.path in items or not item.label:
            raise UserError(f"it lists {item.path} twice, or with an empty label")
        label = item.label
        if isinstance(label, PerFrame):
            label = dataclasses.replace(label, names=tuple(map(parse_class, label.names)))
        items[item.path] = dataclasses.replace(
            item,
            label=parse_class(label) if isinstance(label, str) else label,
            gender=parse_gender(item.gender),
            split=item.split and (find_split(item.split) or item.split),
        )
    return dataclasses.replace(
        dataset,
        items=list(items.values()),
        classes=tuple(map(parse_class, dataset.classes)),
        class_values={parse_class(name): value for name, value in dataset.class_values.items()},
    )


def remove_repeats(keyed_items: Iterable[tuple[Any, Item]]) -> tuple[dict[Any, Item], dict[str, str]]:
    """Returns the first item of each key, and `Dataset.ignored` for the others."""
    items: dict[Any, Item] = {}
    firsts = [(item, items.setdefault(key, item)) for key, item in keyed_items]
    return items, {item.path: f"it repeats {first.path}" for item, first in firsts if first is not item}
