"""The flags of `evaluate --events`. This module imports nothing slow, so that `--help` is quick."""

import argparse
import math
import re

from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class

SMOOTHING_FLAGS = ("threshold", "smoothing_seconds", "min_seconds")
_EVENT_FLAGS = ("annotations", "tier", "subjects", "subject_pattern", "min_iou", "match", *SMOOTHING_FLAGS)
_SHARED_FLAGS = ("events", "predictions", "output", "positive", "no_faces")


def add_event_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("events").add_argument
    add("--annotations", metavar="FILE_OR_DIR", help="labeled intervals: CSV, BORIS, ELAN, Label Studio or OpenLABEL")
    add("--tier", action="append", default=[], metavar="NAME", help="read only this tier; repeat for several")
    add("--subjects", metavar="CSV", help="a table with the columns subject, gender and any attributes")
    add("--subject-pattern", type=_compile_pattern, metavar="REGEX", help="its first group is the subject in each path")
    add("--min-iou", type=float, default=0.2, metavar="X", help="minimum overlap of a match (default: %(default)s)")
    help_text = "the event types or classes that detect a label, as in drowsy=closure,yawn; repeat for several"
    add("--match", type=_parse_match, action="append", default=[], metavar="LABEL=TYPES", help=help_text)
    add = parser.add_argument_group("events from per-frame predictions").add_argument
    add("--smoothing-seconds", type=float, default=0.5, metavar="S", help="window of the mean (default: %(default)s)")
    add("--threshold", type=float, default=0.5, metavar="P", help="minimum mean probability (default: %(default)s)")
    add("--min-seconds", type=float, default=1.0, metavar="S", help="minimum event duration (default: %(default)s)")


def validate_event_flags(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> bool:
    """Returns whether `flags` ask for events to be scored. Exits or raises UserError if they conflict."""
    given = [name for name, value in vars(flags).items() if value != parser.get_default(name)]
    is_scoring_events = flags.events is not None or bool(flags.predictions and flags.annotations)
    for name in given:
        if name not in _SHARED_FLAGS and (name in _EVENT_FLAGS) != is_scoring_events:
            relation = "does not apply" if is_scoring_events else "applies only"
            parser.error(f"--{name.replace('_', '-')} {relation} to --events with --annotations")
    if is_scoring_events and not flags.annotations:
        parser.error("--events needs --annotations")
    if not 0 <= flags.min_iou <= 1:
        raise UserError(f"--min-iou={flags.min_iou} must be from 0 to 1.")
    if not (0 < flags.threshold < 1 and 0 <= flags.smoothing_seconds < math.inf and 0 <= flags.min_seconds < math.inf):
        raise UserError(
            f"Expected 0 < --threshold={flags.threshold} < 1, and finite --smoothing-seconds={flags.smoothing_seconds} "
            f"and --min-seconds={flags.min_seconds} of 0 or more."
        )
    return is_scoring_events


def _compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text} is not a regular expression: {error}") from error


def _parse_match(text: str) -> tuple[str, list[str]]:
    label, _, types = text.rpartition("=")
    names = [parse_class(name) for name in (label, *types.split(","))]
    if not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} is not LABEL=TYPES, such as drowsy=closure,yawn")
    return names[0], names[1:]
