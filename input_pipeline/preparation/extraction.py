"""Extracts crops from files on every core. Results go to disk in parts, so a killed run loses seconds of work."""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import json
import posixpath
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import msgpack

from input_pipeline.annotations.labeling import IntervalLabels
from input_pipeline.crops import CropSettings, crop_face
from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.datasets.source import Source
from input_pipeline.faces.face import Detector, Face
from input_pipeline.faces.search import ImageDriverFinder
from input_pipeline.faces.tracking import DriverTracker, TrackerState, track_driver
from input_pipeline.media.file_types import UnreadableError
from input_pipeline.media.images import read_image
from input_pipeline.media.pixels import Image, downscale_image
from input_pipeline.media.video import Video
from input_pipeline.preparation.fingerprints import hash_to_unit_interval, serialize_item
from input_pipeline.shards import encode_crop
from swin_flax.core.files import write_atomically, write_json

PART_VERSION = 1  # Hashed into every job key, so a new version invalidates older parts and prepared data.
FRAMES_PER_PART = 200
_MEAN_IMAGES_PER_JOB = 200
_MAX_BATCH_IMAGES, _MAX_BATCH_PIXELS = 8, 8_000_000

ProgressCallback = Callable[[Item, float], None]  # Takes a video and the seconds of it that are done.


@dataclasses.dataclass(frozen=True)
class Job:
    """One video, or consecutive images. The key hashes all that its crops depend on, so not labels or splits."""

    key: str
    items: Sequence[Item]
    size: int  # Bytes.
    strides: tuple[int, ...]  # A video's frame is kept if its index is a multiple of any.


class JobResult(NamedTuple):
    """Stored in KEY.json as a list, so the order of the fields is the format."""

    part_count: int
    skipped: dict[str, str]  # Path -> reason.
    video_frames: int | None = None
    warnings: Sequence[str] = ()
    video_duration: float = 0.0  # Seconds.


class ExtractedFrame(NamedTuple):
    """Stored in KEY-N.msgpack as a list, so the order of the fields is the format."""

    item_index: int
    frame_index: int
    crops: dict[str, bytes]  # Empty when there is no face.
    time: float | None = None  # None for an image, and in the parts of the first two releases.


@dataclasses.dataclass
class Extractor:
    dataset: Dataset
    source: Source | None
    detector: Detector | None
    seat: str | None
    crop_types: tuple[str, ...]
    crop_settings: CropSettings
    directory: Path
    _cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)

    def plan_jobs(self, video_strides: dict[str, tuple[int, ...]]) -> list[Job]:
        # A path's hash ends a group, so adding or removing a file changes one job and not all later ones.
        groups: list[list[Item]] = []
        is_boundary = True
        for item in self.dataset.items:
            if is_boundary or item.is_video:
                groups.append([])
            groups[-1].append(item)
            is_full = len(groups[-1]) >= 2 * _MEAN_IMAGES_PER_JOB
            is_boundary = item.is_video or is_full or hash_to_unit_interval(item.path) < 1 / _MEAN_IMAGES_PER_JOB
        return [self._create_job(items, video_strides.get(items[0].path, ())) for items in groups]

    def _create_job(self, items: list[Item], strides: tuple[int, ...]) -> Job:
        """The hashed text is a stored format: with another, prepared data would no longer match its command."""
        stats = [self.source.stat(self._resolve_path(item)) for item in items] if self.source else []
        files = [repr((item.path, item.frame)) if self.source else serialize_item(item) for item in items]
        lengths = ", ".join(f"{key}={value!r}" for key, value in dataclasses.asdict(self.crop_settings).items())
        detector, seat = self.detector and self.detector.name, self.seat or "largest"
        settings = f"({PART_VERSION}, {detector!r}, {seat!r}, {self.crop_types}, CropSettings({lengths}))"
        text = f"({settings}, {strides}, [{', '.join(files)}], {stats})"
        text += " with times" if isinstance(items[0].label, IntervalLabels) else ""  # Older parts have none.
        return Job(hashlib.sha256(text.encode()).hexdigest()[:32], items, sum(size for size, _ in stats), strides)

    @contextlib.contextmanager
    def run_jobs(
        self, jobs: Sequence[Job], worker_count: int, report_progress: ProgressCallback
    ) -> Iterator[Iterator[tuple[Job, JobResult]]]:
        """Yields an iterator of results in completion order. Decoders and detectors release the GIL."""
        opencv_thread_count = cv2.getNumThreads()
        cv2.setNumThreads(1)
        pool = concurrent.futures.ThreadPoolExecutor(worker_count)
        try:
            # Largest first, so that the run does not end with one long video on one core.
            futures = {
                pool.submit(self._run_job, job, max(1, worker_count // len(jobs)), report_progress): job
                for job in sorted(jobs, key=lambda job: -job.size)
            }
            yield ((futures[future], future.result()) for future in concurrent.futures.as_completed(futures))
        finally:
            self._cancelled.set()
            pool.shutdown(cancel_futures=True)
            cv2.setNumThreads(opencv_thread_count)

    def read_job_result(self, job: Job) -> JobResult | None:
        """Returns None if the job has not finished, or if one of its files is damaged."""
        try:
            result = JobResult(*json.loads((self.directory / f"{job.key}.json").read_bytes()))
            return result if self._count_intact_parts(job) >= result.part_count else None
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def delete_job_result(self, key: str) -> None:
        (self.directory / f"{key}.json").unlink()

    def read_extracted_crops(self, job: Job, result: JobResult) -> Iterator[ExtractedFrame]:
        for index in range(result.part_count):
            yield from (ExtractedFrame(*frame) for frame in self._read_part(job, index)["frames"])

    def _get_part_path(self, job: Job, index: int) -> Path:
        return self.directory / f"{job.key}-{index}.msgpack"

    def _read_part(self, job: Job, index: int) -> dict[str, Any]:
        stored = msgpack.unpackb(self._get_part_path(job, index).read_bytes())
        if "frames" in stored:  # The first two releases wrote no checksum.
            return stored
        if zlib.crc32(stored["content"]) != stored["crc32"]:
            raise ValueError(f"The checksum of part {index} of job {job.key} is wrong.")
        return msgpack.unpackb(stored["content"])

    def _count_intact_parts(self, job: Job) -> int:
        """Counts up to the first part that is missing or damaged."""
        part_count = 0
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            while self._read_part(job, part_count):
                part_count += 1
        return part_count

    def _write_part(self, job: Job, index: int, part: dict[str, Any]) -> None:
        content = msgpack.packb(part)
        write_atomically(
            self._get_part_path(job, index), msgpack.packb({"crc32": zlib.crc32(content), "content": content})
        )

    def _resolve_path(self, item: Item) -> str:
        return posixpath.normpath(posixpath.join(self.dataset.root or "", item.path))

    def _run_job(self, job: Job, thread_count: int, report_progress: ProgressCallback) -> JobResult:
        result = self.read_job_result(job)
        if result is None:
            try:
                result = (
                    self._extract_video(job, thread_count, report_progress)
                    if job.strides
                    else self._extract_images(job)
                )
            except UnreadableError as error:
                result = JobResult(0, {job.items[0].path: error.reason})
            write_json(self.directory / f"{job.key}.json", result)
        return result

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise concurrent.futures.CancelledError

    def _encode_crops(self, image: Image, face: Face | None) -> dict[str, bytes]:
        if self.dataset.cropped:
            crop = downscale_image(image, self.crop_settings.max_pixels)
            return {self.dataset.cropped: encode_crop(crop, lossless=True)}
        crops = crop_face(image, face, self.crop_types, self.crop_settings) if face else {}
        return {crop_type: encode_crop(crop) for crop_type, crop in crops.items()}

    def _extract_images(self, job: Job) -> JobResult:
        frames, skipped = [], {}
        batch: dict[int, Image] = {}
        finder = ImageDriverFinder(self.detector, self.seat) if self.detector else None
        for index, item in enumerate(job.items):
            self._raise_if_cancelled()
            if self.dataset.draw:
                frames.append(ExtractedFrame(index, item.frame, self._encode_crops(*self.dataset.draw(item))))
                continue
            assert self.source
            try:
                batch[index] = read_image(self.source.read(self._resolve_path(item)))
            except UnreadableError as error:
                skipped[item.path] = error.reason
            pixel_count = sum(image.size for image in batch.values()) // 3
            if len(batch) == _MAX_BATCH_IMAGES or pixel_count >= _MAX_BATCH_PIXELS or index == len(job.items) - 1:
                images, paths = list(batch.values()), [job.items[item_index].path for item_index in batch]
                drivers = finder.find_drivers(images, paths) if finder else [(image, None) for image in images]
                for item_index, (image, face) in zip(batch, drivers, strict=True):
                    crops = self._encode_crops(image, face)
                    frames.append(ExtractedFrame(item_index, job.items[item_index].frame, crops))
                batch = {}
        self._write_part(job, 0, {"frames": frames})
        return JobResult(1, skipped)

    def _extract_video(self, job: Job, thread_count: int, report_progress: ProgressCallback) -> JobResult:
        assert self.source
        part_count = self._count_intact_parts(job)
        last_part: dict[str, Any] = self._read_part(job, part_count - 1) if part_count else {"through": -1}
        frames: list[ExtractedFrame] = []

        def is_selected(frame_index: int) -> bool:
            self._raise_if_cancelled()
            # Frames before the resume point are decoded again, because seeking is not frame-accurate.
            return frame_index > last_part["through"] and any(frame_index % stride == 0 for stride in job.strides)

        def write_part(last_index: int) -> None:
            state = tracker and tracker.state.serialize()
            self._write_part(job, part_count, {"frames": frames, "through": last_index, "tracker": state})

        with self.source.open_local_file(self._resolve_path(job.items[0]), self.directory) as path:
            video = Video(path, job.items[0].path, thread_count)
            tracker = DriverTracker(self.detector, self.seat) if self.detector else None
            if tracker:
                tracker.scan_recording(video)
            if tracker and part_count:
                tracker.state = TrackerState.deserialize(last_part["tracker"])
            for frame, image, face in track_driver(video, tracker, is_selected):
                frames.append(ExtractedFrame(0, frame.index, self._encode_crops(image, face), round(frame.time, 6)))
                if len(frames) == FRAMES_PER_PART:
                    write_part(frame.index)
                    report_progress(job.items[0], frame.time)
                    part_count, frames = part_count + 1, []
        write_part(video.frame_count - 1)
        return JobResult(part_count + 1, {}, video.frame_count, video.warnings, video.end_time)
