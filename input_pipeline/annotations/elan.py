"""ELAN's annotation format (EAF). Times are milliseconds."""

import math
import urllib.parse
from pathlib import Path

from pympi.Elan import Eaf

from input_pipeline.annotations.model import Interval, Recording
from input_pipeline.media.file_types import VIDEO_SUFFIXES, is_video
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class
from swin_flax.core.paths import normalize_path


def read_elan_file(file: Path) -> tuple[Recording, list[str]]:
    """Returns the annotations of the first linked video, and the names of all tiers, empty ones included."""
    try:
        document = Eaf(file, suppress_version_warning=True)
        media: dict[str, str] = next(
            (media for media in document.media_descriptors if is_video(media["MEDIA_URL"])), {}
        )
        intervals = _read_intervals(document, file, int(media.get("TIME_ORIGIN", 0)))
    except Exception as error:  # pympi raises the base class for malformed XML.
        raise UserError(f"{file} is not a valid ELAN file ({error!r:.200}). Open it in ELAN and save it.") from error
    urls = [media[name] for name in ("RELATIVE_MEDIA_URL", "MEDIA_URL") if media.get(name)]
    # ELAN writes file names as they are, and other tools percent-encode them.
    paths = [normalize_path(text.removeprefix("file:")) for url in urls for text in (urllib.parse.unquote(url), url)]
    paths = paths or [file.stem + suffix for suffix in (".mp4", *sorted(VIDEO_SUFFIXES))]
    return Recording(paths[0], str(file), intervals, path_hints=tuple(paths[1:])), list(document.tiers)


def _read_intervals(document: Eaf, file: Path, time_origin: int) -> tuple[Interval, ...]:
    """`time_origin` is the position in the video of the annotations' time 0."""
    aligned = {key: value for tier in document.tiers.values() for key, value in tier[0].items()}
    references = {key: value for tier in document.tiers.values() for key, value in tier[1].items()}
    # The annotations of a symbolic subdivision have an order and no times.
    subdivided = {parent for parent, _, previous, _ in references.values() if previous}

    def find_bounds(key: str) -> list[float]:
        for _ in document.tiers:  # A reference points to the parent tier, so this also ends a cycle.
            if key in references and references[key][0] not in subdivided:
                key = references[key][0]
        times = [document.timeslots[slot] for slot in aligned[key][:2]] if key in aligned else [None, None]
        return [math.nan if time is None else (time + time_origin) / 1000 for time in times]

    intervals = []
    for tier, (tier_aligned, tier_references, *_) in document.tiers.items():
        values = {key: aligned[key][2] for key in tier_aligned} | {key: references[key][1] for key in tier_references}
        has_values = any(map(str.strip, values.values()))  # Otherwise the tier is named after its behavior.
        for key, value in values.items():
            (start, end), label = find_bounds(key), parse_class(value if has_values else tier)
            intervals.append(Interval(start, end, label, tier, f"{file}, tier {tier}, annotation {key}"))
    return tuple(intervals)
