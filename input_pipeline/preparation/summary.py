"""The warnings of summary.json, and its text for a terminal."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from swin_flax.core.errors import format_truncated_list

_MAX_LISTED = 10


def collect_warnings(splits: Mapping[str, Any], is_split_by_frame: bool) -> Iterator[tuple[str, str]]:
    """Yields the code and text of each reason why a score on `splits` (of summary.json) may be too high or partial."""
    unknown_count = sum(split["examples"] - sum(split["subject_examples"].values()) for split in splits.values())
    if is_split_by_frame:
        yield (
            "split_by_frame",
            "The split is by frame, so subjects leak between splits and scores overstate new drivers'.",
        )
    elif unknown_count and len(splits) > 1:
        text = f"{unknown_count:,} examples have no known subject, so the split may leak people between its parts."
        yield "possible_leak", f"{text} --subject-pattern reads subjects from the paths."
    for name, split in splits.items():
        if missing_classes := [label for label, count in split["labels"].items() if not count]:
            yield "preparation", f"The {name} split has no example of {', '.join(missing_classes)}."
        if (no_face_count := sum(split["no_face"].values())) and name != "train":
            text = f"No face was found in {no_face_count:,} of {no_face_count + split['examples']:,} {name} frames"
            yield "no_face", f"{text}, so a score on that split does not cover them. no_face.csv lists them."


def format_summary(summary: Mapping[str, Any]) -> str:
    splits, classes = summary["splits"], summary["class_names"]
    genders = sorted({gender for split in splits.values() for gender in split["genders"]})
    count_rows = [["split", "rows" if "sequences" in summary else "examples", "subjects", *classes, *genders]]
    coverage_rows = [[f"faces found ({summary['detector']})", *classes]]
    subject_lines = []
    for name, split in splits.items():
        counts = [split["examples"], len(split["subjects"]), *split["labels"].values()]
        counts += [split["genders"].get(gender, 0) for gender in genders]
        count_rows.append([name, *(f"{count:,}" for count in counts)])
        coverages = split["face_coverage"].values()
        coverage_rows.append([name, *("-" if coverage is None else f"{coverage:.1%}" for coverage in coverages)])
        if subjects := [f"{key}\N{NO-BREAK SPACE}({count:,})" for key, count in split["subject_examples"].items()]:
            text = f"{name} subjects: {format_truncated_list(subjects, 2 * _MAX_LISTED)}"
            subject_lines.append(textwrap.fill(text, 110, subsequent_indent="  ").replace("\N{NO-BREAK SPACE}", " "))
    positive = f"; positive class {summary['positive_class']}" if summary["positive_class"] else ""
    values = summary.get("class_values")
    ordinal = f"; ordinal, with the values {', '.join(f'{value:g}' for value in values)}" if values else ""
    content = f"crops {', '.join(summary['crop_kinds'])}"
    if sequences := summary.get("sequences"):
        content = f"{format_truncated_list(sequences['features'])} in {len(sequences['recordings']):,} recordings"
    lines = [f"{summary['dataset']}: {content}{ordinal}{positive}", *_align_columns(count_rows)]
    lines += ["", *_align_columns(coverage_rows), "", *subject_lines] if summary["detector"] else ["", *subject_lines]
    for field in ("skipped", "ignored"):
        if summary[field]:
            lines.append(f"{len(summary[field]):,} files {field} (summary.json lists all):")
            lines += [f"  {entry['path']}: {entry['reason']}" for entry in summary[field][:_MAX_LISTED]]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in summary["warnings"])]).rstrip()


def _align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
