"""One run of `swin-flax monitor`: connects a capture source, a `Monitor` and the sinks."""

import argparse
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from swin_flax.core.files import write_atomically, write_json
from swin_flax.realtime.capture.sources import CaptureSource
from swin_flax.realtime.monitor import Monitor
from swin_flax.realtime.records import Event, FrameResult
from swin_flax.realtime.sinks import writers
from swin_flax.realtime.sinks.display import AlarmPlayer, Window
from swin_flax.realtime.sinks.frame_table import FrameTableWriter
from swin_flax.realtime.sinks.output_files import STDOUT_PATH, claim_output_files
from swin_flax.realtime.sinks.overlay import CamOverlay, draw_overlay
from swin_flax.realtime.sinks.timeline import Timeline


class SinkGroup:
    """The sinks that the flags select, which `stack` closes. No file changes before all of them are known to work."""

    def __init__(
        self, flags: argparse.Namespace, monitor: Monitor, source: CaptureSource, stack: contextlib.ExitStack
    ) -> None:
        self._flags, self._settings, self._stack = flags, monitor.settings, stack
        self._cam = CamOverlay(monitor.analyzer.eye_classifier) if flags.cam else None
        self._window = self._close_on_exit(Window()) if flags.show else None
        has_sound = (flags.show or source.is_live) if flags.sound is None else flags.sound
        self._player = self._close_on_exit(AlarmPlayer()) if has_sound else None
        paths = list(filter(None, (flags.events, flags.csv, flags.video_out, flags.summary, flags.timeline)))
        stack.enter_context(claim_output_files(paths, flags.sources[0], flags.overwrite))
        is_piped, auxiliary_names = flags.events == STDOUT_PATH, monitor.auxiliary_names
        self._terminal = sys.stderr if is_piped else sys.stdout
        self._events_file = sys.stdout if is_piped else flags.events and self._open_file(flags.events)
        self._table = flags.csv and FrameTableWriter(self._open_file(flags.csv), auxiliary_names)
        frame_rate = source.video.frame_rate if source.video else 30
        self._video = flags.video_out and self._close_on_exit(writers.VideoWriter(flags.video_out, frame_rate))
        self._timeline = flags.timeline and Timeline(self._settings)

    def _close_on_exit(self, resource: Any) -> Any:
        return self._stack.enter_context(contextlib.closing(resource))

    def _open_file(self, path: Path) -> TextIO:
        return self._close_on_exit(path.open("w", buffering=1, encoding="utf-8", newline=""))

    def write_result(self, result: FrameResult, frame_index: int | None) -> bool:
        """Returns False once the user has closed the window."""
        if self._table:
            self._table.write_result(result, frame_index)
        for sink in filter(None, (self._player, self._timeline)):
            sink.write_result(result)
        self.write_events(result.events)
        if not (self._video or self._window):
            return True
        canvas = draw_overlay(result, self._settings)
        if self._cam:
            self._cam.draw_maps(canvas, result)
        if self._video:
            self._video.write_frame(canvas, result.time)
        return self._window is None or self._window.show_image(canvas)

    def write_events(self, events: list[Event]) -> None:
        if self._events_file:
            writers.write_events(self._events_file, events)
        if self._timeline:
            self._timeline.write_events(events)
        for event in events:
            if event.type != "blink":
                print(writers.format_event(event), file=self._terminal, flush=True)

    def write_summary(self, summary: dict[str, Any]) -> None:
        if self._flags.summary:
            write_json(self._flags.summary, summary)
        if self._timeline:
            write_atomically(self._flags.timeline, self._timeline.render_png())
        print(writers.format_summary(summary), file=self._terminal)


def run_session(flags: argparse.Namespace, monitor: Monitor, source: CaptureSource) -> None:
    """Processes `source` until it ends. The events in progress and the summary are written even after an error."""
    if source.video:
        monitor.preview(source.video)
    with contextlib.ExitStack() as stack:
        sinks = SinkGroup(flags, monitor, source, stack)
        stop_event = stack.enter_context(_handle_stop_signals())
        frames = stack.enter_context(contextlib.closing(iter(source)))
        start_time = time.monotonic()
        try:
            for frame in frames:
                if flags.show and not source.is_live:
                    stop_event.wait(start_time + frame.time - time.monotonic())
                is_stopped = stop_event.is_set() or frame.time > flags.seconds
                if is_stopped or not sinks.write_result(monitor.update(frame.image, frame.time), frame.frame_index):
                    break
        finally:
            elapsed = time.monotonic() - start_time
            sinks.write_events(monitor.finish())
            summary = monitor.summary()
            speed = {"dropped_frames": source.dropped_count, "frames_per_second": round(summary["frames"] / elapsed, 1)}
            sinks.write_summary({**summary, "source": source.name, **speed})


@contextlib.contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that the first SIGINT or SIGTERM sets. A second signal raises KeyboardInterrupt."""
    stop_event = threading.Event()

    def request_stop(*_: object) -> None:
        if stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, request_stop) for number in signals}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
