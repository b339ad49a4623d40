"""ASAM OpenLABEL and its predecessor VCD 4, as the DMD data set uses them.

An action's type is TIER/LABEL, and its frame intervals count from 0 with both ends included.
"""

from pathlib import Path
from typing import Any

from input_pipeline.annotations.model import Interval, Recording
from input_pipeline.media.file_types import VIDEO_SUFFIXES, is_video
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class, parse_gender
from swin_flax.core.paths import normalize_path

_LABELS = {"yawning with hand": "yawn", "yawning without hand": "yawn"}


def is_openlabel_document(document: Any) -> bool:
    return isinstance(document, dict) and not document.keys().isdisjoint(("openlabel", "vcd"))


def parse_openlabel_document(document: dict[str, Any], file: Path) -> Recording:
    """Returns the actions in the frames of the face camera, or of the only camera."""
    root = document["openlabel"] if "openlabel" in document else document["vcd"]
    metadata = root.get("metadata", {})
    streams = root.get("streams") or metadata.get("streams") or {}
    cameras = {name: stream for name, stream in streams.items() if stream.get("type", "camera") == "camera"}
    names = [name for name in cameras if "face" in name.lower()] or list(cameras)
    if len(names) > 1:
        raise UserError(f"{file} has the cameras {', '.join(names)}. Rename the driver's to face_camera.")
    camera = cameras[names[0]] if names else {}
    # DMD numbers the frames of a mosaic of all cameras, which starts with the earliest and ends with the latest.
    spans = [_get_frame_span(stream) for stream in cameras.values()]
    shift, end_frame = _get_frame_span(camera)
    first_frame = min([0, *(start for start, _ in spans)])
    offset, frame_count = shift - first_frame, end_frame - shift
    mosaic_length = max((end for _, end in spans), default=0) - first_frame

    intervals = []
    for key, action in _index_elements(root.get("actions", {})).items():
        tier, _, label = action["type"].rpartition("/")
        label = _LABELS.get(label.lower(), parse_class(label))
        for number, bounds in enumerate(action.get("frame_intervals", ()), 1):
            origin = f"{file}, action {key} ({action['type']}), interval {number}"
            first, last = bounds["frame_start"], bounds["frame_end"]
            if not 0 <= first <= last:
                raise UserError(f"{origin}: frames {first} to {last} are negative or end before they start.")
            start, end = max(0, first - offset), last + 1 - offset
            if frame_count and last < mosaic_length:
                end = min(end, frame_count)
            if start < end:
                intervals.append(Interval(start, end, label, tier, origin))

    paths = [normalize_path(path) for path in (camera.get("uri"), metadata.get("tagged_file")) if path]
    paths = list(filter(is_video, paths)) or [file.stem + suffix for suffix in (".mp4", *sorted(VIDEO_SUFFIXES))]
    subject, gender = _parse_driver(root, file)
    return Recording(paths[0], str(file), tuple(intervals), "frames", tuple(paths[1:]), subject=subject, gender=gender)


def _index_elements(elements: Any) -> dict[Any, dict[str, Any]]:
    """VCD 4.0 has lists, and later versions have objects keyed by uid."""
    return elements if isinstance(elements, dict) else dict(enumerate(elements))


def _get_frame_span(stream: dict[str, Any]) -> tuple[int, int]:
    """Returns the stream's first frame and its exclusive end. They are equal if its length is not given."""
    properties = stream.get("stream_properties", {})
    shift = properties.get("sync", {}).get("frame_shift", 0)
    return shift, shift + properties.get("total_frames", 0)


def _parse_driver(root: dict[str, Any], file: Path) -> tuple[str, str]:
    """Returns the name and the gender of the object of type `driver`. The name "driver" identifies nobody."""
    driver = next((x for x in _index_elements(root.get("objects", {})).values() if x.get("type") == "driver"), {})
    texts = {text.get("name"): text["val"] for text in driver.get("object_data", {}).get("text", ())}
    name = str(driver.get("name", ""))
    try:
        return "" if name.lower() == "driver" else name, parse_gender(texts.get("gender", ""))
    except UserError as error:
        raise UserError(f"{file}, object {name}: {error}") from error
