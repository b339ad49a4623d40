"""The one path from video frames to the driver's face, for prepare, predict, explain and monitor."""

import contextlib
import copy
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np

from input_pipeline.faces.exposure import ExposureNormalizer
from input_pipeline.faces.face import Detector, Face
from input_pipeline.faces.search import (
    SEARCH_SIDES,
    AmbiguousDriverError,
    correct_orientation,
    correct_tilt,
    detect_faces,
    detect_in_region,
    estimate_roll,
    find_nearest_face,
    is_driver_ambiguous,
    select_driver,
)
from input_pipeline.media.file_types import UnreadableError
from input_pipeline.media.pixels import Image, rotate_image
from input_pipeline.media.video import Frame, Video

_MAX_REUSE_SECONDS = 0.25  # How long a static face keeps its landmarks without a detection.
_STATIC_CORRELATION = 0.97  # Between two thumbnails of a static face.
_THUMBNAIL_SIDE = 32
_RETRY_SECONDS = 0.1  # Between detections while the driver is lost.
_MIN_VOTE_SECONDS, _MAX_VOTE_SECONDS = 0.5, 4.0  # Between whole-frame searches. It grows with the driver's votes.
_ORIENTATION_VOTE_COUNT = 3  # After these, the orientation is checked only while the driver is lost.
_MAX_DISPLACEMENT = 1.0  # How far a face may move undetected and keep its identity, in face sizes.
_MAX_DUPLICATE_IOU = 0.3  # Boxes that overlap more are one face.
_REASSIGN_SECONDS = 2.0  # How long the driver must be lost before a face at a new position can be the driver.
_REASSIGN_SIZE_RATIO = 0.7
_SWITCH_SIZE_RATIO = 1.15  # Hysteresis: faces of equal size would otherwise alternate as the largest.
_MAX_PASSENGER_COUNT = 8
_ESTABLISHED_VOTE_COUNT = 3  # A driver with fewer votes may be a false detection.
_SEAT_WIDTH = (
    1.5  # The horizontal distance from the driver's face beyond which a face is in another seat, in face sizes.
)
_SAME_SCENE_CORRELATION = 0.6  # Between two thumbnails of the whole frame, unless the camera has moved.
_CUT_CORRELATION = 0.3  # Between two consecutive thumbnails of the face, unless the frame was rotated or cut.
_LIVE_AMBIGUITY_SECONDS, _FILE_AMBIGUITY_SECONDS = 2.0, 3.0  # How long a second face must stay in view.
_MIN_ABSENCE_SECONDS, _MAX_ABSENCE_SECONDS = 1.0, 10.0  # Until that face is forgotten: before that time, and after it.


class _Sample(NamedTuple):
    quarter_turns: int
    faces: list[Face]
    width: int  # Of the upright image.


@dataclasses.dataclass
class TrackerState:
    """Everything that a tracker remembers. Faces are in the upright image's pixels, and times in seconds."""

    driver: Face | None = None  # The last detection.
    passengers: list[Face] = dataclasses.field(default_factory=list)
    vote_count: int = 0  # Whole-frame searches that selected this driver.
    switch_vote_count: int = 0  # Consecutive searches that selected another face.
    seen_at: float = 0.0
    voted_at: float = 0.0
    detected_at: float = -math.inf
    face_thumbnail: np.ndarray | None = None  # None while the driver is lost.
    quarter_turns: int = 0
    orientation_vote_count: int = 0
    orientation_voted_at: float = -math.inf
    is_tilted: bool = False
    tilt_checked_at: float = -math.inf
    frame_width: int = 0
    scene_thumbnail: np.ndarray | None = None  # Of the last whole-frame search that found the driver.
    ambiguous_since: float | None = None  # The first and the last search that found a second face of similar size.
    ambiguous_at: float = 0.0
    exposure: ExposureNormalizer = dataclasses.field(default_factory=ExposureNormalizer)  # Not stored.

    def serialize(self) -> dict[str, Any]:
        """Returns the `tracker` entry of a part file of prepare.

        It restarts the noise filter, whose state is a whole frame, so that a resumed job writes the same crops.
        """
        self.exposure = ExposureNormalizer()
        faces = [[face.box.tolist(), face.landmarks.tolist()] for face in (self.driver, *self.passengers) if face]
        fields = {key: getattr(self, field) for key, field in _STORED_FIELDS.items()}
        arrays = {key: value.tolist() for key, value in fields.items() if isinstance(value, np.ndarray)}
        return fields | arrays | {"faces": faces}

    @classmethod
    def deserialize(cls, stored: dict[str, Any]) -> "TrackerState":
        """Absent keys get their defaults: the first two releases stored only the first four and `faces`."""
        faces = [Face(np.array(box), np.array(landmarks)) for box, landmarks in stored["faces"]]
        fields: dict[str, Any] = {field: stored[key] for key, field in _STORED_FIELDS.items() if key in stored}
        fields |= {field: np.array(value, np.float32) for field, value in fields.items() if isinstance(value, list)}
        return cls(faces[0] if faces else None, faces[1:], **fields)


_STORED_FIELDS = {
    "votes": "vote_count",
    "rival_votes": "switch_vote_count",
    "seen_at": "seen_at",
    "surveyed_at": "voted_at",
    "detected_at": "detected_at",
    "face_thumbnail": "face_thumbnail",
    "quarter_turns": "quarter_turns",
    "orientation_votes": "orientation_vote_count",
    "orientation_voted_at": "orientation_voted_at",
    "is_tilted": "is_tilted",
    "tilt_checked_at": "tilt_checked_at",
    "frame_width": "frame_width",
    "scene_thumbnail": "scene_thumbnail",
    "ambiguous_since": "ambiguous_since",
    "ambiguous_at": "ambiguous_at",
}


class DriverTracker:
    """Tracks the driver's face, and reports no face rather than a passenger's while the driver is lost.

    Most frames cost one detection in a small region. The whole frame is searched every few seconds, as a vote on which
    face is the driver's.

    Args:
        detector: The face detector.
        seat: Which face is the driver's: "largest", "left" or "right", or None if the user has not said.
        reuse_landmarks: Whether to skip the detection while the face is static, as the monitor does for speed. It
            then undoes the face's roll in every detection, which costs less than checking for a tilt.
    """

    def __init__(self, detector: Detector, seat: str | None = None, reuse_landmarks: bool = False) -> None:
        self._detector, self._seat, self._reuse_landmarks = detector, seat, reuse_landmarks
        self._recording_name: object = None
        self._ambiguity_seconds = _LIVE_AMBIGUITY_SECONDS
        self.state = TrackerState()

    @property
    def is_ambiguous(self) -> bool:
        """Whether no seat was given, and a second face of similar size has been in view for a while."""
        state = self.state
        return (
            state.ambiguous_since is not None and state.ambiguous_at - state.ambiguous_since >= self._ambiguity_seconds
        )

    def scan_recording(self, video: Video) -> None:
        """Selects the track of `video` with the largest faces and, unless it is live, the orientation and the driver.

        It uses frames from across the recording, whose start may show only a passenger.

        Raises:
            AmbiguousDriverError: No seat was given, and most frames have two faces of similar size.
        """
        if video.is_live and len(video.tracks) == 1:
            return
        scans = {track: self._scan_track(video, track) for track in video.tracks}
        video.track = max(scans, key=lambda track: _compute_mean_face_size(scans[track]))
        if video.is_live:
            return
        if not scans[video.track]:
            next(video.read_frames())  # Raises the cause, before the caller opens any output.
        self._recording_name = video.name
        self._ambiguity_seconds = min(_FILE_AMBIGUITY_SECONDS, video.duration / 2 or math.inf)
        samples = [sample for sample in scans[video.track] if sample.faces]
        if not samples:
            return
        quarter_turns = statistics.mode(sample.quarter_turns for sample in samples)
        samples = [sample for sample in samples if sample.quarter_turns == quarter_turns]
        ambiguous_count = sum(is_driver_ambiguous(sample.faces, self._seat) for sample in samples)
        if ambiguous_count > max(1, len(samples) / 2):
            raise AmbiguousDriverError(video.name)
        # Only the frames with the most faces show who sits where.
        max_face_count = max(len(sample.faces) for sample in samples)
        candidates = {
            driver: faces
            for _, faces, width in samples
            if len(faces) == max_face_count and (driver := select_driver(faces, self._seat, width))
        }

        def count_votes(candidate: Face) -> int:
            return sum(find_nearest_face([face], candidate, _MAX_DISPLACEMENT) is not None for face in candidates)

        driver = max(candidates, key=count_votes, default=None)
        passengers = [face for face in candidates[driver] if face is not driver] if driver else []
        self.state = TrackerState(driver, passengers, len(samples), quarter_turns=quarter_turns)
        self.state.orientation_vote_count = min(len(samples), _ORIENTATION_VOTE_COUNT - 1)
        if ambiguous_count:
            self.state.voted_at = -math.inf
            self._check_start_for_ambiguity(video)

    def _check_start_for_ambiguity(self, video: Video) -> None:
        """Tracks the first seconds on trial, so that a video with few key frames is rejected before any output."""
        state, stride = copy.deepcopy(self.state), math.ceil(_MIN_VOTE_SECONDS * video.frame_rate)
        with contextlib.suppress(UnreadableError):  # The real pass reports it, after the frames that can be read.
            for frame, _, _ in track_driver(video, self, lambda index: index % stride == 0):
                if frame.time > self._ambiguity_seconds + _MIN_ABSENCE_SECONDS:
                    break
        self.state = state

    def _scan_track(self, video: Video, track: int) -> list[_Sample]:
        video.track, samples = track, []
        for frame in video.sample_frames():
            image = ExposureNormalizer().normalize_frame(frame)
            turns, faces = correct_orientation(self._detector, image, detect_faces(self._detector, [image])[0])
            samples.append(_Sample(turns, faces, image.shape[1 - turns % 2]))
        return samples

    def update(self, image: Image, time: float) -> tuple[Image, Face | None]:
        """Returns the upright, normally exposed frame and the driver's face in it. `time` is in seconds.

        Raises:
            AmbiguousDriverError: `is_ambiguous` became true in a recording that `scan_recording` scanned.
        """
        if self.state.frame_width not in (0, image.shape[1]):
            self.state = TrackerState(quarter_turns=self.state.quarter_turns)
        self.state.frame_width, previous_thumbnail = image.shape[1], self.state.face_thumbnail
        image = self._normalize_exposure(image, time)
        upright = self._track_frame(image, time)
        if _compute_correlation(previous_thumbnail, self.state.face_thumbnail) < _CUT_CORRELATION:
            self.state.orientation_vote_count = min(self.state.orientation_vote_count, _ORIENTATION_VOTE_COUNT - 1)
            if self._vote_on_orientation(image, time):
                upright = self._track_frame(image, time)
        if self.state.face_thumbnail is None:
            return upright, None
        self.state.seen_at = time
        return upright, self.state.driver

    def _normalize_exposure(self, image: Image, time: float) -> Image:
        state, face_pixels = self.state, None
        if state.driver and state.face_thumbnail is not None:
            face_pixels = (np.rot90(image, state.quarter_turns) if state.quarter_turns else image)[state.driver.region]
        return state.exposure.normalize_frame(image, time, face_pixels)

    def _track_frame(self, image: Image, time: float) -> Image:
        """Updates the state, and returns the upright frame."""
        self._vote_on_orientation(image, time)
        state = self.state
        image = rotate_image(image, state.quarter_turns)
        if not self._reuse_landmarks or self._needs_detection(image, time):
            face = self._detect_driver(image, time)
            face = face and self._check_tilt(image, face, time)
            state.driver, state.detected_at = face or state.driver, time
            state.face_thumbnail = _compute_face_thumbnail(image, face) if face else None
        return image

    def _vote_on_orientation(self, image: Image, time: float) -> bool:
        """Returns whether the orientation changed, which resets the state."""
        state = self.state
        is_confirmed = state.orientation_vote_count >= _ORIENTATION_VOTE_COUNT
        interval = 4 * _MIN_VOTE_SECONDS if is_confirmed else _MIN_VOTE_SECONDS
        is_due = time - max(state.orientation_voted_at, state.seen_at if is_confirmed else -math.inf) >= interval
        if not (is_due and self._detector.upright_score):
            return False
        image = rotate_image(image, state.quarter_turns)
        (faces,) = detect_faces(self._detector, [image], SEARCH_SIDES[:1])
        quarter_turns, faces = correct_orientation(self._detector, image, faces)
        if quarter_turns:
            total_turns = (state.quarter_turns + quarter_turns) % 4
            state = self.state = TrackerState(quarter_turns=total_turns, frame_width=state.frame_width)
        state.orientation_vote_count += bool(faces)
        state.orientation_voted_at = time
        return bool(quarter_turns)

    def _needs_detection(self, image: Image, time: float) -> bool:
        state = self.state
        age = time - state.detected_at
        if state.driver is None or state.face_thumbnail is None:
            return age >= _RETRY_SECONDS or time - state.seen_at < _RETRY_SECONDS
        if age >= _MAX_REUSE_SECONDS:
            return True
        return (
            _compute_correlation(state.face_thumbnail, _compute_face_thumbnail(image, state.driver))
            < _STATIC_CORRELATION
        )

    def _detect_driver(self, image: Image, time: float) -> Face | None:
        state = self.state
        tracked = self._refine_face(image, state.driver) if state.driver else None
        if tracked and self._is_passenger(tracked):
            tracked = None
        interval = min(_MIN_VOTE_SECONDS * max(state.vote_count, 1), _MAX_VOTE_SECONDS)
        is_undecided = state.switch_vote_count or (state.ambiguous_since is not None and not self.is_ambiguous)
        is_vote_due = time - state.voted_at >= (_MIN_VOTE_SECONDS if is_undecided else interval)
        if tracked and not is_vote_due:
            return tracked

        (faces,) = detect_faces(self._detector, [image])
        driver = tracked or self._reidentify_driver(image, faces, time)
        if driver is None:
            return None
        faces = [driver, *(face for face in faces if face.compute_iou(driver) < _MAX_DUPLICATE_IOU)]
        self._update_ambiguity(faces, time)
        state.scene_thumbnail = _compute_thumbnail(image)
        if is_vote_due:
            state.voted_at, driver = time, self._vote_on_driver(driver, faces[1:], image.shape[1])
        passengers = [face for face in faces if face is not driver]
        hidden_passengers = [
            face
            for face in state.passengers
            if face.compute_iou(driver) < _MAX_DUPLICATE_IOU
            and not find_nearest_face(passengers, face, _MAX_DISPLACEMENT)
        ]
        state.passengers = [*passengers, *hidden_passengers][:_MAX_PASSENGER_COUNT]
        return driver if driver is tracked else self._refine_face(image, driver) or driver

    def _update_ambiguity(self, faces: list[Face], time: float) -> None:
        state = self.state
        if is_driver_ambiguous(faces, self._seat):
            state.ambiguous_since = time if state.ambiguous_since is None else state.ambiguous_since
            state.ambiguous_at = time
        elif time - state.ambiguous_at >= (_MAX_ABSENCE_SECONDS if self.is_ambiguous else _MIN_ABSENCE_SECONDS):
            state.ambiguous_since = None
        if self.is_ambiguous and self._recording_name:
            raise AmbiguousDriverError(f"{self._recording_name}, from {state.ambiguous_since:.1f} s,")

    def _refine_face(self, image: Image, face: Face) -> Face | None:
        """Detects `face` in its region, with its roll undone once a tilt was found.

        An upright recording thus keeps the crops of earlier releases, whose hashes identify a bundle's training data.
        """
        undoes_roll = (self._reuse_landmarks or self.state.is_tilted) and self.state.face_thumbnail is not None
        return detect_in_region(self._detector, [image], [face], [estimate_roll(face) if undoes_roll else 0])[0]

    def _check_tilt(self, image: Image, face: Face, time: float) -> Face:
        state = self.state
        interval = _MAX_VOTE_SECONDS if face.score >= self._detector.upright_score else _MIN_VOTE_SECONDS
        if self._reuse_landmarks or state.is_tilted or time - state.tilt_checked_at < interval:
            return face
        corrected = correct_tilt(self._detector, image, face)
        state.is_tilted, state.tilt_checked_at = corrected is not face, time
        return corrected

    def _is_passenger(self, face: Face) -> bool:
        """Returns whether `face` is nearer to a passenger's last position than to the driver's."""
        driver = self.state.driver
        return driver is not None and any(
            find_nearest_face([face], passenger, _MAX_DISPLACEMENT)
            and face.compute_distance(passenger) < face.compute_distance(driver)
            for passenger in self.state.passengers
        )

    def _vote_on_driver(self, driver: Face, others: list[Face], image_width: int) -> Face:
        """Returns the driver, which changes when another face has more consecutive votes than it has in total."""
        state = self.state
        min_size = 0 if self._seat in ("left", "right") else _SWITCH_SIZE_RATIO * driver.size
        selected = select_driver([driver, *(face for face in others if face.size > min_size)], self._seat, image_width)
        if selected is None or selected is driver:
            state.vote_count, state.switch_vote_count = state.vote_count + 1, 0
            return driver
        state.switch_vote_count += 1
        if state.switch_vote_count <= state.vote_count:
            return driver
        state.vote_count, state.switch_vote_count = state.switch_vote_count, 0
        return selected

    def _reidentify_driver(self, image: Image, faces: list[Face], time: float) -> Face | None:
        """Selects the driver among a whole frame's faces, when the region around the last position has none."""
        state = self.state
        if state.driver is None:
            return select_driver(faces, self._seat, image.shape[1])
        candidates = [face for face in faces if not self._is_passenger(face)]
        face = find_nearest_face(candidates, state.driver, _MAX_DISPLACEMENT)
        if face or time - state.seen_at < _REASSIGN_SECONDS:
            return face
        driver = state.driver
        candidates = [face for face in candidates if face.size > _REASSIGN_SIZE_RATIO * driver.size]
        is_same_scene = _compute_correlation(state.scene_thumbnail, _compute_thumbnail(image)) > _SAME_SCENE_CORRELATION
        if is_same_scene and state.vote_count >= _ESTABLISHED_VOTE_COUNT:  # The camera has not moved, nor the seat.
            candidates = [
                face for face in candidates if abs(face.center - driver.center)[0] < _SEAT_WIDTH * driver.size
            ]
        face = select_driver(candidates, self._seat, image.shape[1])
        if face:
            state.vote_count = 0
        return face


def track_driver(
    video: Video, tracker: DriverTracker | None, is_selected: Callable[[int], bool]
) -> Iterator[tuple[Frame, Image, Face | None]]:
    """Yields each selected frame of a video, with its upright pixels and the driver's face.

    Args:
        video: The video.
        tracker: A tracker that has scanned `video`, or None if the frames are crops and have no face to detect.
        is_selected: Takes a frame's index. Other frames are decoded, but not converted to RGB.
    """
    for frame in video.read_frames():
        if is_selected(frame.index):
            image = frame.to_rgb()
            yield (frame, *tracker.update(image, frame.time)) if tracker else (frame, image, None)


def _compute_mean_face_size(samples: list[_Sample]) -> float:
    """Returns the mean size of each sample's largest face, as a fraction of the image width."""
    return statistics.fmean(
        [max((face.size for face in faces), default=0) / width for _, faces, width in samples] or [0]
    )


def _compute_correlation(first: np.ndarray | None, second: np.ndarray | None) -> float:
    """Returns 1 if either thumbnail is missing."""
    return 1.0 if first is None or second is None else float(first @ second)


def _compute_face_thumbnail(image: Image, face: Face) -> np.ndarray:
    center, radius = face.landmarks.mean(axis=0), 0.4 * face.width
    (left, top), (right, bottom) = ((center + offset).clip(0).astype(int).tolist() for offset in (-radius, radius))
    return _compute_thumbnail(image[top : bottom + 1, left : right + 1])


def _compute_thumbnail(image: Image) -> np.ndarray:
    """Returns a zero-mean unit vector, so that the dot product of two thumbnails is their correlation."""
    if not image.size:
        return np.zeros(_THUMBNAIL_SIDE**2, np.float32)
    gray = cv2.cvtColor(cv2.resize(image, (2 * _THUMBNAIL_SIDE, 2 * _THUMBNAIL_SIDE)), cv2.COLOR_RGB2GRAY)
    pixels = cv2.pyrDown(gray).astype(np.float32).ravel()
    pixels -= pixels.mean()
    return pixels / (np.linalg.norm(pixels) + 1e-6)
