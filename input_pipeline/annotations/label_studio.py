"""Label Studio's JSON and JSON-MIN exports of TimelineLabels. Ranges are frames from 1, with both ends included."""

import math
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from input_pipeline.annotations.model import Interval, Recording
from input_pipeline.media.file_types import is_video
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class
from swin_flax.core.paths import normalize_path

_FRAME_RATE_KEYS = ("fps", "framerate", "frame_rate")
_UPLOAD_PREFIX = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-(?=[^/]+$)")


def is_label_studio_export(document: Any) -> bool:
    task = document[0] if isinstance(document, list) and document else document
    return isinstance(task, dict) and ({"data", "annotations"} <= task.keys() or "annotation_id" in task)


def parse_label_studio_export(document: Any, name: str) -> list[Recording]:
    """Omits the tasks without a submitted annotation. The name of a TimelineLabels control is a tier."""
    recordings, result_types = list[Recording](), set[str]()
    tasks = document if isinstance(document, list) else [document]
    for task in _group_minimal_tasks(tasks) if "data" not in tasks[0] else tasks:
        origin = f"{name}, task {task.get('id', len(recordings) + 1)}"
        annotations = [annotation for annotation in task.get("annotations", ()) if not annotation.get("was_cancelled")]
        annotations = [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations
        result_types.update(result["type"] for annotation in annotations for result in annotation["result"])
        data = {key.lower(): value for key, value in task["data"].items()}
        # Label Studio counts frames at the rate of its configuration, which the export holds only as task data.
        frame_rate = next((float(data[key]) for key in _FRAME_RATE_KEYS if data.get(key)), None)
        versions = [tuple(_parse_results(annotation["result"], origin, frame_rate)) for annotation in annotations]
        if len({frozenset((x.start, x.end, x.label, x.tier) for x in intervals) for intervals in versions}) > 1:
            raise UserError(
                f"{origin}: its {len(versions)} annotations differ. Mark one as ground truth, or delete the others."
            )
        if versions:
            path = _find_video_path(data, origin)
            original_path = _UPLOAD_PREFIX.split(path)[-1]
            unit: Any = "seconds" if frame_rate else "frames"
            recordings.append(Recording(original_path, origin, versions[0], unit, (path,)))
    if result_types and "timelinelabels" not in result_types:
        raise UserError(
            f"{name} has no TimelineLabels regions, only {', '.join(sorted(result_types))}. Label the videos with "
            "Label Studio's Video Frame Classification template."
        )
    return recordings


def _group_minimal_tasks(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Converts JSON-MIN, which has a row for each annotation with the data and the controls side by side."""
    tasks: dict[Any, dict[str, Any]] = {}
    for row in rows:
        results = [
            {"type": "timelinelabels", "from_name": control, "value": value}
            for control, values in row.items()
            for value in (values if isinstance(values, list) else ())
            if isinstance(value, dict) and "ranges" in value
        ]
        task = tasks.setdefault(row["id"], {"id": row["id"], "data": row, "annotations": []})
        task["annotations"] += [{"result": results}] if row.get("annotation_id") else []
    return list(tasks.values())


def _parse_results(results: list[dict[str, Any]], origin: str, frame_rate: float | None) -> Iterator[Interval]:
    for number, result in enumerate(results, 1):
        if result["type"] == "timelinelabels":
            region = f"{origin}, region {result.get('id', number)}"
            for bounds in result["value"]["ranges"]:
                first, last = (math.nan if bounds.get(key) is None else bounds[key] for key in ("start", "end"))
                if last < first:
                    raise UserError(f"{region}: the range from frame {first} to {last} ends before it starts.")
                start, end = (first - 1) / (frame_rate or 1), last / (frame_rate or 1)
                for label in result["value"].get("timelinelabels") or [""]:
                    yield Interval(start, end, parse_class(label), result.get("from_name", ""), region)


def _find_video_path(data: dict[str, Any], origin: str) -> str:
    """Returns the path in the first URL of a video. Local storage has it in the query, as ?d=PATH."""
    for value in [data.get("video"), *data.values()]:
        if isinstance(value, str):
            address, _, query = value.partition("?")
            path = urllib.parse.unquote(query.removeprefix("d=") if query.startswith("d=") else address)
            if is_video(path):
                return normalize_path(path)
    raise UserError(f"{origin}: its data has no address of a video file. Import the tasks with the videos' paths.")
