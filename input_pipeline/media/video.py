"""Decodes video files and streams to the pixels and times that a player shows."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from input_pipeline.media.file_types import UnreadableError, validate_image_size
from input_pipeline.media.pixels import Image, reduce_bit_depth

logger = logging.getLogger(__name__)

NETWORK_TIMEOUT_SECONDS = 5.0
MAX_TIMESTAMP_JUMP_SECONDS = 10.0  # FFmpeg's `dts_delta_threshold`.
_DEFAULT_FRAME_RATE = 30.0
_MAX_MISSING_FRAME_COUNT = 5
_MAX_REORDERED_FRAME_COUNT = 8  # Remuxed B-frames have timestamps that are out of order by fewer frames.
# These would make FFmpeg open other files or addresses, or render a text file as video.
_INDIRECT_FORMATS = {"concat", "dash", "hls", "image2", "imf", "rtp", "rtsp", "sap", "sdp", "tty", "vobsub"}
_FILE_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": ",".join(av.formats_available - _INDIRECT_FORMATS)}
_URL_OPTIONS = {
    "protocol_whitelist": "http,https,tcp,tls,udp,rtp,rtsp,rtsps,rtmp,rtmps,srt,crypto",
    "rtsp_transport": "tcp",
    "analyzeduration": "500000",
}
_IMAGE_STREAM_FORMATS = {"mpjpeg", "jpeg_pipe", "png_pipe"}


class _FrameConverter:
    """Converts to RGB, with the stream's sample aspect ratio and the display matrix of its first frame."""

    def __init__(self, stream: av.VideoStream, first_frame: av.VideoFrame, max_side: int | None) -> None:
        self._reformatter, self._max_side = VideoReformatter(), max_side
        self._sample_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        self._matrix = None
        if side_data := first_frame.side_data.get("DISPLAYMATRIX"):
            matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].T.astype(float)
            if np.linalg.det(matrix):
                matrix /= np.linalg.norm(matrix, axis=0)  # The demuxer reports the scale as the sample aspect ratio.
                self._matrix = None if np.array_equal(matrix, np.eye(2)) else matrix

    def convert_frame(self, frame: av.VideoFrame) -> Image:
        if frame.format.name.startswith("gray16"):
            frame = av.VideoFrame.from_ndarray(reduce_bit_depth(frame.to_ndarray()), "gray")
        size = (frame.width * self._sample_aspect_ratio, frame.height)
        scale = min(1, self._max_side / max(size)) if self._max_side else 1
        width, height = (max(1, round(side * scale)) for side in size)
        pixels = self._reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        if self._matrix is None:
            return np.ascontiguousarray(pixels)
        output_size = (np.abs(self._matrix) @ (width, height)).round().astype(int)
        offset = (output_size - 1 - self._matrix @ (width - 1, height - 1)) / 2
        return cv2.warpAffine(pixels, np.column_stack([self._matrix, offset]), output_size.tolist())


@dataclasses.dataclass(frozen=True)
class Frame:
    index: int  # Counts undecodable frames too, so that per-frame labels stay aligned.
    time: float  # Seconds since the first frame. Strictly increasing.
    _decoded: av.VideoFrame
    _converter: _FrameConverter

    def to_rgb(self) -> Image:
        return self._converter.convert_frame(self._decoded)


class _Clock:
    """Maps timestamps to increasing times from 0. A restart, or a missing timestamp, advances one frame period."""

    def __init__(self, frame_rate: float, max_jump: float) -> None:
        self._period, self._max_jump = 1 / frame_rate, max_jump
        self._time = -self._period
        self._offset: float | None = None
        self._skipped_periods = 0.0  # Recent frame periods with no frame, which a reordered frame may belong to.

    def advance(self, timestamp: float | None) -> float:
        step = None if timestamp is None or self._offset is None else timestamp + self._offset - self._time
        if step is not None and 0 < step <= self._max_jump:
            self._time += step
            skipped_periods = self._skipped_periods + step / self._period - 1
            self._skipped_periods = min(max(skipped_periods, 0), _MAX_REORDERED_FRAME_COUNT)
        elif (
            step is not None and self._skipped_periods > 0.5 and -_MAX_REORDERED_FRAME_COUNT * self._period < step <= 0
        ):
            self._time, self._skipped_periods = self._time + 1e-4, self._skipped_periods - 1
        else:
            self._time += self._period
            self._offset = self._offset if timestamp is None else self._time - timestamp
        return self._time


class Video:
    """A video file, or a file or live stream at a URL. Opening and reading raise UnreadableError.

    Args:
        location: A path, or a URL as a string.
        name: What messages call the video. The default is `location`, without a URL's credentials and query.
        thread_count: Decoder threads.
        max_side: Larger frames are downscaled during color conversion, which is much cheaper than afterward.

    Attributes:
        tracks: The frame rate of each video track, by stream index, with FFmpeg's default track first.
        track: The stream index of the track to read.
        duration: Seconds, or 0 if the container does not say.
        is_live: Whether the video is a stream with no end.
        has_timestamps: False if the times are computed from a frame rate, which FFmpeg may have assumed.
        frame_count: The frames that `read_frames` has passed so far.
        end_time: The time of the last of them, plus its duration.
        warnings: What `read_frames` has skipped or assumed. Each is also logged.
    """

    def __init__(
        self, location: str | os.PathLike[str], name: object = None, thread_count: int = 1, max_side: int | None = None
    ) -> None:
        self._is_url = isinstance(location, str) and "://" in location and not Path(location).exists()
        self._location = str(location if self._is_url else Path(location).absolute())
        self.name = name or (re.sub(r"(?<=://)[^/]*@|\?.*", "", self._location) if self._is_url else location)
        self._thread_count, self._max_side = thread_count, max_side
        self.frame_count, self.end_time, self.warnings = 0, 0.0, list[str]()
        with self._translate_errors():
            # The first read reuses this container, because a camera may be slow to connect or allow one client.
            container = self._unread_container = self._open_container()
        format_name, self._format_flags = container.format.name, container.format.flags
        self.has_timestamps = not (
            av.format.Flags.no_timestamps.value & self._format_flags or format_name in _IMAGE_STREAM_FORMATS
        )
        streams = [stream for stream in container.streams.video if stream.codec_context is not None]
        streams = [stream for stream in streams if av.stream.Disposition.attached_pic not in stream.disposition]
        if not streams:
            raise UnreadableError(self.name, "it has no video stream that FFmpeg can decode")
        self.tracks = {
            stream.index: float(
                (self.has_timestamps and stream.average_rate) or stream.guessed_rate or _DEFAULT_FRAME_RATE
            )
            for stream in sorted(streams, key=lambda stream: stream is not container.streams.best("video"))
        }
        self.track = next(iter(self.tracks))
        self.duration: float = max(container.duration or 0, 0) / av.time_base
        # A file on a server without range requests has a size and no duration. So has a live playlist or a snapshot.
        has_size = (container.size or 0) > 0 and format_name not in _INDIRECT_FORMATS | _IMAGE_STREAM_FORMATS
        self.is_live = self._is_url and not (self.duration or has_size)

    @property
    def frame_rate(self) -> float:
        return self.tracks[self.track]

    def read_frames(self) -> Iterator[Frame]:
        """Yields every decodable frame of `track`. A truncated file raises after its last frame."""
        if len(self.tracks) > 1:
            self._warn(f"has video tracks in the streams {sorted(self.tracks)}; reading stream {self.track}")
        if not (self.has_timestamps or self.is_live):
            self._warn(f"has no timestamps; assuming {self.frame_rate:g} frames per second")
        # MPEG-TS and MPEG-PS timestamps may restart at any value. In other formats a forward jump is a real gap.
        can_jump = av.format.Flags.ts_discont.value & self._format_flags
        clock, converter = _Clock(self.frame_rate, MAX_TIMESTAMP_JUMP_SECONDS if can_jump else np.inf), None
        with self._open_track() as (container, stream):
            uses_dts = container.format.name == "avi"  # AVI has no presentation timestamps.
            packets = container.demux(stream) if self.is_live or can_jump else self._demux_file(container, stream)
            for index, frame in enumerate(_decode_packets(packets)):
                self.frame_count = index + 1
                if frame is None:
                    self._warn("is damaged; skipping the frames that cannot be decoded")
                    continue
                converter = converter or _FrameConverter(stream, frame, self._max_side)
                ticks = frame.dts if uses_dts else frame.pts
                timestamp = None if ticks is None else float(ticks * (stream.time_base or 0))
                time = clock.advance(timestamp)
                self.end_time = time + max(1 / self.frame_rate, float(frame.duration * (stream.time_base or 0)))
                yield Frame(index, time, frame, converter)
        if converter is None:
            raise UnreadableError(self.name, "it has no frame that FFmpeg can decode")

    def sample_frames(self, count: int = 5) -> Iterator[Image]:
        """Yields up to `count` key frames from across `track`, without decoding the rest."""
        # `read_frames` reports any damage.
        with contextlib.suppress(UnreadableError), self._open_track() as (container, stream):
            timestamps, converter = set(), None
            for index in range(count if self.duration else 1):
                if index:
                    container.seek((container.start_time or 0) + round(self.duration * index / count * av.time_base))
                frame = next((frame for frame in _decode_packets(container.demux(stream)) if frame is not None), None)
                if frame is not None and frame.pts not in timestamps:
                    timestamps.add(frame.pts)
                    converter = converter or _FrameConverter(stream, frame, self._max_side)
                    yield converter.convert_frame(frame)

    def _warn(self, message: str) -> None:
        if (warning := f"{self.name} {message}.") not in self.warnings:
            self.warnings.append(warning)
            logger.warning("%s", warning)

    def _open_container(self) -> Any:
        options, timeout = (_URL_OPTIONS, NETWORK_TIMEOUT_SECONDS) if self._is_url else (_FILE_OPTIONS, None)
        return av.open(self._location, container_options=options, timeout=timeout, metadata_errors="ignore")

    @contextlib.contextmanager
    def _open_track(self) -> Iterator[tuple[Any, av.VideoStream]]:
        container, self._unread_container = self._unread_container, None
        with self._translate_errors(), container or self._open_container() as container:
            stream = next((stream for stream in container.streams.video if stream.index == self.track), None)
            if stream is None or stream.codec_context is None:
                raise UnreadableError(self.name, f"its stream {self.track} is no longer a video track")
            validate_image_size(self.name, round(stream.width * max(1, stream.sample_aspect_ratio or 1)), stream.height)
            stream.thread_type, stream.thread_count = "AUTO", self._thread_count
            yield container, stream

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            reason = str(error.strerror)
            if self._is_url:
                reason += "; check the address and the server, which needs range requests for most MP4 files"
            elif not isinstance(error, OSError):
                reason = f"it is damaged, a playlist or not a video ({reason})"
            raise UnreadableError(self.name, reason) from None  # The original error holds the URL's credentials.

    def _demux_file(self, container: Any, stream: av.VideoStream) -> Iterator[av.Packet]:
        """Yields the packets of `stream`, then raises if they end before the length that the header declares."""
        packet_count, declared_count = 0, stream.frames  # 0 if the header has no count.
        end_ticks: dict[int, int] = {}  # By stream index, in that stream's time base.
        for packet in container.demux():
            index, ticks = packet.stream.index, packet.dts if packet.pts is None else packet.pts
            if ticks is not None and (index == stream.index or not declared_count):
                end_ticks[index] = max(end_ticks.get(index, 0), ticks + (packet.duration or 0))
            if index == stream.index:
                packet_count += bool(packet.size)
                yield packet
        # Counting is not enough: AVI headers count dropped frames, and Matroska has only a duration.
        end = max((float(ticks * container.streams[index].time_base) for index, ticks in end_ticks.items()), default=0)
        expected_end = declared_count / self.frame_rate if declared_count else self.duration * self.has_timestamps
        has_all_packets = 0 < declared_count <= packet_count + _MAX_MISSING_FRAME_COUNT
        if not has_all_packets and end < expected_end - _MAX_MISSING_FRAME_COUNT / self.frame_rate:
            raise UnreadableError(self.name, f"it is cut short, at {end:.1f} of {expected_end:.1f} s")


def _decode_packets(packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame | None]:
    """Yields the frames, and None for each packet that the decoder rejects."""
    for packet in packets:
        try:
            frames: Iterable[Any] = packet.decode()
        except av.FFmpegError:
            frames = [None]
        yield from frames
