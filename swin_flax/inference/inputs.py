"""Turns files, directories and arrays into frames with the driver's face, by the same steps as `prepare`."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from input_pipeline.datasets.source import open_source
from input_pipeline.faces.face import Detector, Face
from input_pipeline.faces.search import ImageDriverFinder
from input_pipeline.faces.tracking import DriverTracker, track_driver
from input_pipeline.media.file_types import UnreadableError, is_image, is_video
from input_pipeline.media.images import read_image
from input_pipeline.media.pixels import Image, convert_to_rgb
from input_pipeline.media.video import Video
from swin_flax.core.errors import UserError, format_truncated_list

logger = logging.getLogger(__name__)

Input = str | os.PathLike[str] | np.ndarray
Status = Literal["ok", "no_face", "unreadable"]


@dataclasses.dataclass(frozen=True)
class InputFrame:
    path: str | None  # None for an array.
    index: int | None  # 0 for an image, and None for an unreadable file.
    status: Status
    image: Image | None = None
    face: Face | None = None
    time: float | None = None  # Seconds from a video's first frame.


def list_inputs(inputs: Input | Iterable[Input]) -> list[str | Image]:
    """Expands each directory to its images and videos, and validates every input before any is processed."""
    is_single = isinstance(inputs, str | os.PathLike) or (isinstance(inputs, np.ndarray) and inputs.ndim != 4)
    expanded: list[str | Image] = []
    for item in [inputs] if is_single else inputs:  # type: ignore[union-attr]
        if not isinstance(item, str | os.PathLike):
            expanded.append(convert_to_rgb(item))
        elif Path(item).is_dir():
            files = open_source(item).files
            media_files = {path: name for path, name in files.items() if is_image(path) or is_video(path)}
            if not media_files:
                raise UserError(f"{item} holds no images or videos. Give the directory of the original files.")
            if ignored := format_truncated_list(path for path in files if path not in media_files):
                logger.warning("Ignoring files in %s that have no image or video suffix: %s.", item, ignored)
            expanded += [os.fspath(Path(item, name)) for name in media_files.values()]
        elif Path(item).exists():
            expanded.append(os.fspath(item))
        else:
            raise UserError(f"There is no file or directory at {item}.")
    return expanded


def read_input_frames(
    inputs: Iterable[str | Image], detector: Detector | None, seat: str | None, every: int
) -> Iterator[InputFrame]:
    """Yields each image and every `every`th video frame, and one frame with no image for an unreadable file.

    Without a `detector`, the images are crops.

    Raises:
        AmbiguousDriverError: `seat` is None, and a video or a run of images has two faces of similar size.
    """
    finder = ImageDriverFinder(detector, seat) if detector else None

    def read_faces(item: str | Image, name: str) -> Iterator[tuple[int, Image, Face | None, float | None]]:
        media = _open_media(item, name) if isinstance(item, str) else item
        if isinstance(media, Video):
            tracker = DriverTracker(detector, seat) if detector else None
            if tracker:
                tracker.scan_recording(media)
            for frame, image, face in track_driver(media, tracker, lambda index: index % every == 0):
                yield frame.index, image, face, frame.time
            return
        image, face = finder.find_drivers([media], [name])[0] if finder else (media, None)
        if finder and finder.ambiguous_count:
            logger.warning("%s shows two faces of similar size. Using the larger; choose with --driver.", name)
        yield 0, image, face, None

    for item in inputs:
        # A file name need not be UTF-8, and the output must be.
        path = os.fsencode(item).decode(errors="backslashreplace") if isinstance(item, str) else None
        try:
            for index, image, face, time in read_faces(item, path or "An array"):
                yield InputFrame(path, index, "ok" if face or not detector else "no_face", image, face, time)
        except UnreadableError as error:
            logger.warning("Cannot read %s: %s.", path, error.reason)
            yield InputFrame(path, None, "unreadable")


def _open_media(path: str, name: str) -> Video | Image:
    """A file whose suffix is neither an image's nor a video's is tried as both."""
    if not Path(path).is_file():  # Opening a FIFO would block.
        raise UnreadableError(name, "it is a broken link or not a regular file")
    if is_image(path):
        return read_image(path, name)
    if not is_video(path):
        with contextlib.suppress(UnreadableError):
            return read_image(path, name)
    return Video(path, name)
