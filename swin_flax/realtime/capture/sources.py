"""Frames from a file, a camera or a stream, decoded in a background thread."""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from input_pipeline.media.file_types import is_image
from input_pipeline.media.pixels import Image
from input_pipeline.media.video import MAX_TIMESTAMP_JUMP_SECONDS, NETWORK_TIMEOUT_SECONDS, Video
from swin_flax.core.errors import UserError

MAX_FRAME_SIDE = 1920  # Larger frames are downscaled during decoding.
_FRAME_TIMEOUT_SECONDS = 1.0  # A live source that gives no frame for this long is lost.
_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 0.5
_READ_AHEAD_BYTES = 8 * 2**20

# Frames, each with its timestamp if the source has one, and its index in a recording.
Connection = Generator[tuple[Image, float | None, int | None], None, None]


class SourceFrame(NamedTuple):
    time: float
    image: Image | None  # None while a live source is lost.
    frame_index: int | None = None  # In a recording, where it counts undecodable frames too.


class _QueuedFrame(NamedTuple):
    image: Image
    timestamp: float | None
    frame_index: int | None
    arrival_time: float


class CaptureSource:
    """An iterable of frames: every frame of a recording, or the newest frame of a live source.

    Args:
        location: A camera's number or device, a URL, or a video file.
        retry_seconds: How long to keep reconnecting to a lost live source.

    Attributes:
        video: None for a local camera.
        dropped_count: The live frames that were replaced by a newer one before they were read.
    """

    def __init__(self, location: str, retry_seconds: float) -> None:
        self.video: Video | None = None
        self.name, self.is_live, self.dropped_count = location, True, 0
        self._retry_seconds = retry_seconds
        self._first_image: Image | None = None
        self._is_replaying = False
        self._queue: collections.deque[_QueuedFrame] = collections.deque()
        self._condition = threading.Condition()
        self._is_closed = self._has_ended = False
        self._error: Exception | None = None
        path = Path(location)
        if "://" in location or not (path.is_char_device() or (location.isdecimal() and not path.is_file())):
            if "://" not in location and (is_image(location) or path.is_dir()):
                raise UserError(f"{location} is not a video. `swin-flax predict` takes images and directories.")
            self.video = Video(location, max_side=MAX_FRAME_SIDE)
            self.name, self.is_live = str(self.video.name), self.video.is_live
        self._connection = self._connect()
        # A camera opens at its first frame. A video is read later, once its track has been selected.
        if self.video is None and next(self._connection, None) is None:
            raise UserError(f"Camera {location} gave no frame. Check that it is a working video source.")

    def __iter__(self) -> Generator[SourceFrame, None, None]:
        reader = threading.Thread(target=self._run_reader, daemon=True)
        reader.start()
        try:
            if self.is_live:
                yield from self._read_live_frames()
            while item := self._dequeue_frame(timeout=None):
                yield SourceFrame(item.timestamp or 0.0, item.image, item.frame_index)
        finally:
            with self._condition:
                self._is_closed = True
                self._condition.notify_all()
            reader.join(NETWORK_TIMEOUT_SECONDS + 1)

    def _read_live_frames(self) -> Iterator[SourceFrame]:
        """Times follow the source's timestamps, and the local clock where those are missing or discontinuous."""
        frame_time, last_timestamp, last_arrival = 0.0, None, None
        arrival = start = time.monotonic()
        while True:
            item = self._dequeue_frame(_POLL_SECONDS)
            if item is None:
                now = time.monotonic()
                if now - arrival >= _FRAME_TIMEOUT_SECONDS + self._retry_seconds:
                    advice = "Check the source, or raise --retry-seconds."
                    if self._is_replaying:
                        advice = (
                            "Each connection repeats the same frames, so it is a file of unknown size. Download it."
                        )
                    raise UserError(f"{self.name} gave no new frame for {now - arrival:.0f} s. {advice}")
                if now - arrival >= _FRAME_TIMEOUT_SECONDS:
                    frame_time, last_timestamp, last_arrival = frame_time + now - (last_arrival or start), None, now
                    yield SourceFrame(frame_time, None)
                continue
            image, timestamp, _, arrival = item
            if last_arrival is not None:
                elapsed = max(arrival - last_arrival, 0.0)
                step = 0.0 if timestamp is None or last_timestamp is None else timestamp - last_timestamp
                frame_time += step if 0 < step < elapsed + MAX_TIMESTAMP_JUMP_SECONDS else elapsed
            last_timestamp, last_arrival = timestamp, arrival
            yield SourceFrame(frame_time, image)

    def _connect(self) -> Connection:
        if self.video is None:
            yield from _read_camera(self.name)
            return
        for count, frame in enumerate(self.video.read_frames()):
            image = frame.to_rgb()
            if count == 0 and self.video.has_timestamps:
                # A file that is served without a length looks live, and every reconnection would replay it.
                self._is_replaying = self._first_image is not None and np.array_equal(image, self._first_image)
                if self._is_replaying:
                    return
                self._first_image = image.copy()
            yield image, frame.time if self.video.has_timestamps or not self.is_live else None, frame.index

    def _run_reader(self) -> None:
        try:
            self._enqueue_frames(self._connection)
            while self.is_live and not self._is_closed:
                time.sleep(_RECONNECT_SECONDS)
                self._enqueue_frames(self._connect())
        except Exception as error:
            self._error = error
        finally:
            with self._condition:
                self._has_ended = True
                self._condition.notify_all()

    def _enqueue_frames(self, connection: Connection) -> None:
        def has_capacity() -> bool:
            return self._is_closed or len(self._queue) * image.nbytes < _READ_AHEAD_BYTES

        with contextlib.closing(connection), contextlib.suppress(*([UserError] if self.is_live else [])):
            for image, timestamp, frame_index in itertools.takewhile(lambda _: not self._is_closed, connection):
                with self._condition:
                    if self.is_live:
                        self.dropped_count += len(self._queue)
                        self._queue.clear()
                    self._condition.wait_for(has_capacity)
                    self._queue.append(_QueuedFrame(image, timestamp, frame_index, time.monotonic()))
                    self._condition.notify_all()

    def _dequeue_frame(self, timeout: float | None) -> _QueuedFrame | None:
        """Returns None after `timeout` or the last frame."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._has_ended, timeout)
            self._condition.notify_all()
            if self._queue:
                return self._queue.popleft()
            if self._error:
                raise self._error
            return None


def _read_camera(device: str) -> Connection:
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    is_index = device.isdecimal() and len(device) < 4
    capture = cv2.VideoCapture(int(device)) if is_index else cv2.VideoCapture(device, cv2.CAP_V4L2)
    try:
        if not capture.isOpened():
            raise UserError(
                f"Cannot open camera {device}. Check that it is plugged in, that you have permission and that no other "
                "program uses it, or give another number, a video file or a URL."
            )
        while (result := capture.read())[0]:
            yield cv2.cvtColor(result[1], cv2.COLOR_BGR2RGB), None, None
    finally:
        capture.release()
