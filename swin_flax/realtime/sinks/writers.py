"""Writers for the events, the annotated video and the terminal."""

import fractions
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import av

from input_pipeline.media.pixels import Image
from swin_flax.realtime.records import (
    Event,
)

EVENTS_VERSION = 1
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv")
_TICKS_PER_SECOND = 90_000


def write_events(file: TextIO, events: Iterable[Event]) -> None:
    for event in events:
        print(json.dumps(event.to_json() | {"format_version": EVENTS_VERSION}), file=file, flush=True)


def format_event(event: Event) -> str:
    if event.end is not None:
        note = " during a yawn" if event.details.get("during_yawn") else ""
        return f"{event.start:9.2f} s  {event.type}{note}, until {event.end:.2f} s"
    prefix = f"ALERT level {event.details['level']}" if event.type == "alert" else "warning"
    description = "ALARM: eyes closed" if event.type == "alarm" else f"{prefix}: {event.details['cause']}"
    return f"{event.raised_at:9.2f} s  {description} since {event.start:.2f} s"


def format_summary(summary: dict[str, Any]) -> str:
    seconds, frames = summary["seconds"], summary["frames"]
    dropped = f"; {summary['dropped_frames']:,} stale frames dropped" if summary["dropped_frames"] else ""
    states = ", ".join(f"{state} {seconds[state]:.1f} s" for state in ("open", "closed", "unknown"))
    perclos = "unknown" if summary["perclos"] is None else f"{summary['perclos']:.1%}"
    counts = ", ".join(
        f"{event_type} {count}" for event_type, count in summary["events"].items() if event_type != "warning"
    )
    speed = f"{summary['frames_per_second']:.0f} frames/s{dropped}"
    head = "Head: no neutral pose was measured."
    if summary["neutral_yaw"] is not None:
        neutral = f"yaw {summary['neutral_yaw']:.0f}, pitch {summary['neutral_pitch']:.0f} degrees"
        head = f"Head: looking away {summary['looking_away_seconds']:.1f} s. Neutral pose: {neutral}."
    lines = [
        f"{frames:,} frames, {seconds['total']:.1f} s of video, at {speed}.",
        f"Eyes: {states}. PERCLOS {perclos}. Longest closure {summary['longest_closure']:.2f} s.",
        head,
        f"Events: {counts}. Highest alert level {summary['highest_alert_level']}.",
    ]
    if not summary["frames_with_face"]:
        lines.append("No face was found, so this says nothing about the driver.")
    elif seconds["unknown"] > seconds["total"] / 2:
        lines.append("The eyes could not be read for most of the time, so closures may have been missed.")
    return "\n".join(lines)


class VideoWriter:
    """H.264 with the source's own timestamps. The container is fragmented, so a killed run leaves a playable file."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        options = {} if path.suffix.lower() == ".mkv" else {"movflags": "hybrid_fragmented+frag_keyframe"}
        self._container = av.open(str(path.absolute()), "w", container_options=options | {"flush_packets": "1"})
        self._stream = self._container.add_stream(
            "libx264",
            fractions.Fraction(frame_rate).limit_denominator(1001),
            options={"preset": "veryfast", "tune": "zerolatency", "g": "60"},
        )
        self._stream.codec_context.time_base = fractions.Fraction(1, _TICKS_PER_SECOND)
        self._last_pts: int | None = None

    def write_frame(self, image: Image, time: float) -> None:
        frame = av.VideoFrame.from_ndarray(image, format="rgb24")
        if self._last_pts is None:
            self._stream.width, self._stream.height, self._last_pts = frame.width, frame.height, -1
        self._last_pts = max(round(time * _TICKS_PER_SECOND), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, self._stream.codec_context.time_base
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._last_pts is not None:
            self._container.mux(self._stream.encode())
        self._container.close()
