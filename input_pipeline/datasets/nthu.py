"""NTHU-DDD: videos with a label for each frame. Its evaluation videos are the papers' test set."""

import dataclasses
import re
from typing import NamedTuple

from input_pipeline.datasets.dataset import Dataset, Item, PerFrame, remove_repeats
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.source import Source
from swin_flax.core.errors import UserError

BEHAVIORS = ("nonsleepyCombination", "sleepyCombination", "slowBlinkWithNodding", "yawning")
SCENARIO = r"(?P<scenario>(?:night_?)?(?:no|sun)?glasses)"
BEHAVIOR = rf"(?P<behavior>{'|'.join(BEHAVIORS)})"
_EVALUATION_SUBJECTS = ("004", "022", "026", "030")
_DIGIT_NAMES = {
    "drowsiness": ("alert", "drowsy"),
    "eye": ("still", "sleepy"),
    "head": ("still", "nodding", "looking_aside"),
    "mouth": ("still", "yawning", "talking"),
}
_LABEL_TYPE = rf"(?P<label_type>{'|'.join(_DIGIT_NAMES)})"
_VIDEO_PATTERNS = (rf"(?P<subject>\d+)/{SCENARIO}/{BEHAVIOR}\.\w+$", rf"(?P<subject>\d+)_{SCENARIO}_mix\.\w+$")
_LABEL_PATTERNS = (
    rf"{SCENARIO}/(?P<subject>\d+)_{BEHAVIOR}_{_LABEL_TYPE}\.txt$",
    rf"(?P<subject>\d+)_{SCENARIO}_mixing_{_LABEL_TYPE}\.txt$",
)


class Recording(NamedTuple):
    subject: str
    scenario: str
    behavior: str

    @classmethod
    def from_match(cls, match: re.Match[str]) -> "Recording":
        scenario = match["scenario"].lower().replace("_", "").replace("nightno", "night_no")
        spelling = match.groupdict().get("behavior", "").lower()
        behavior = next((name for name in BEHAVIORS if name.lower() == spelling), "mix")
        return cls(match["subject"].zfill(3), scenario, behavior)

    def get_attributes(self) -> dict[str, str]:
        glasses = {"noglasses": "no", "sunglasses": "sunglasses"}.get(re.sub("night_?", "", self.scenario), "yes")
        lighting = "night" if self.scenario.startswith("night") else "day"
        return {"scenario": self.scenario, "behaviour": self.behavior, "glasses": glasses, "lighting": lighting}


@register_dataset(
    "nthu", expects="videos such as 001/glasses/yawning.avi or 004_glasses_mix.mp4, with their label files"
)
def read(source: Source) -> Dataset:
    label_files: dict[Recording, dict[str, str]] = {}
    # The test labels come twice; the copy in wh/ is used only where the other is absent.
    for path in sorted(source.files, key=lambda path: "/wh/" in f"/{path.lower()}"):
        if match := _match_any(_LABEL_PATTERNS, path):
            label_files.setdefault(Recording.from_match(match), {}).setdefault(match["label_type"].lower(), path)

    matches = filter(None, (_match_any(_VIDEO_PATTERNS, path) for path in source.videos()))
    videos = [(Recording.from_match(match), match.string) for match in matches]
    by_recording, ignored = remove_repeats(
        (key, _read_item(source, path, key, label_files.get(key, {}))) for key, path in videos
    )
    items = list(by_recording.values())
    if all(item.split != "test" for item in items):
        items = [dataclasses.replace(item, split="test") if item.split == "holdout" else item for item in items]
    orphans = (path for key, files in label_files.items() if key not in by_recording for path in files.values())
    return Dataset(items, ignored=ignored | dict.fromkeys(orphans, "its video is missing"))


def _match_any(patterns: tuple[str, ...], path: str) -> re.Match[str] | None:
    return next(filter(None, (re.search(f"(?:^|/){pattern}", path, re.IGNORECASE) for pattern in patterns)), None)


def _read_item(source: Source, path: str, recording: Recording, files: dict[str, str]) -> Item:
    if "drowsiness" not in files:
        raise UserError(
            f"{path} has no label file ending in _drowsiness.txt. Restore it from the download, or remove the video."
        )
    per_frame = {name: _read_frame_labels(source, file, _DIGIT_NAMES[name]) for name, file in sorted(files.items())}
    label = per_frame.pop("drowsiness")
    is_evaluation = recording.subject in _EVALUATION_SUBJECTS or re.search(r"(^|/)evaluation[ _]dataset/", path.lower())
    split = "train" if recording.behavior != "mix" else "test" if is_evaluation else "holdout"
    return Item(path, label, recording.subject, split=split, attributes={**recording.get_attributes(), **per_frame})


def _read_frame_labels(source: Source, path: str, names: tuple[str, ...]) -> PerFrame:
    digits = "".join(source.read(path).decode("utf-8-sig", "replace").split())
    if invalid := re.search(f"[^0-{len(names) - 1}]|^$", digits):
        raise UserError(
            f"{path} should hold one digit from 0 to {len(names) - 1} for each frame, and has "
            f"{invalid[0] or 'nothing'!r} for frame {invalid.start():,}. Restore it from the download."
        )
    return PerFrame(digits.encode(), names, path)
