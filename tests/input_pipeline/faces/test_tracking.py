import subprocess
import sys

import cv2
import msgpack
import numpy as np
import pytest

from input_pipeline.crops import crop_face
from input_pipeline.faces.search import AmbiguousDriverError, ImageDriverFinder
from input_pipeline.faces.tracking import DriverTracker, TrackerState, track_driver
from input_pipeline.media.video import Video
from tests.media_files import make_noise_image, write_video


def find_drivers(detector, images, seat=None):
    return [face for _, face in ImageDriverFinder(detector, seat).find_drivers(images, range(len(images)))]


@pytest.fixture
def draw_cabin(cabin_frames, yunet):
    """draw_cabin(driver, passenger) draws real heads of those heights; the driver sits on the right."""
    frames = cabin_frames(500)
    heads = [
        crop_face(frame, face)["face_margin"] for frame, face in zip(frames, find_drivers(yunet, frames), strict=True)
    ]

    def draw(driver, passenger):
        image = np.full((240, 400, 3), 90, np.uint8)
        for head, height, x in zip(heads, (driver, passenger), (300, 100), strict=True):
            if height:
                width = round(height * 0.38)
                image[120 - height // 2 :, x - width : x + width][:height] = cv2.resize(head, (2 * width, height))
        return image

    return draw


def track_scenes(tracker, draw_cabin, scenes):
    """One letter for each half second: D for the driver, P for the passenger, - for nobody."""
    images = [draw_cabin(*sizes) for sizes, count in scenes for _ in range(count)]
    faces = [tracker.update(image, index / 2)[1] for index, image in enumerate(images)]
    return "".join("-" if face is None else "D" if face.center[0] > 200 else "P" for face in faces)


def track_file(path, detector, seat=None, stride=1):
    video, tracker = Video(path), DriverTracker(detector, seat)
    tracker.scan_recording(video)
    return [face for _, _, face in track_driver(video, tracker, lambda index: index % stride == 0)]


def test_tracker_stays_on_selected_seat(test_data_directory, yunet):
    for seat, is_left in (("left", True), ("right", False)):
        faces = [face for face in track_file(test_data_directory / "clips/two_faces.gif", yunet, seat, 2) if face]
        assert len(faces) >= 24
        assert {face.center[0] < 240 for face in faces} == {is_left}


def test_tracker_ignores_passenger_while_driver_is_lost(yunet, draw_cabin):
    scenes = [((160, 140), 4), ((0, 140), 30), ((160, 140), 2)]
    assert track_scenes(DriverTracker(yunet), draw_cabin, scenes) == "D" * 4 + "-" * 30 + "DD"


def test_tracker_ignores_briefly_larger_passenger(yunet, draw_cabin):
    scenes = [((140, 110), 30), ((140, 150), 2), ((140, 200), 8), ((140, 110), 2)]
    assert track_scenes(DriverTracker(yunet), draw_cabin, scenes) == "D" * 42


def test_tracker_finds_late_driver(yunet, draw_cabin):
    assert track_scenes(DriverTracker(yunet), draw_cabin, [((0, 110), 2), ((160, 110), 8)]).endswith("D" * 6)


def test_tracker_recovers_after_camera_moves(yunet, draw_cabin):
    assert track_scenes(DriverTracker(yunet), draw_cabin, [((160, 0), 3), ((0, 160), 6)]) == "DDD---PPP"


def test_scan_recording_finds_driver_absent_from_start(tmp_path, yunet, draw_cabin):
    path = write_video(tmp_path / "a.avi", [draw_cabin(0, 130)] * 36 + [draw_cabin(160, 130)] * 24)
    faces = track_file(path, yunet, "largest", stride=6)
    assert [face and bool(face.center[0] > 200) for face in faces] == [None] * 6 + [True] * 4


def test_find_drivers_selects_largest_face_or_seat(yunet, draw_cabin):
    image = draw_cabin(160, 120)
    assert find_drivers(yunet, [image])[0].center[0] > 200
    assert find_drivers(yunet, [image], "left")[0].center[0] < 200
    assert find_drivers(yunet, [draw_cabin(0, 0), image[:1, :1], image[:2]]) == [None] * 3


def test_yunet_detects_nothing_in_tiny_images(yunet, draw_cabin):
    tiny = [make_noise_image(seed, (side, side, 3)) for seed, side in enumerate((8, 16, 24, 32) * 5)]
    detections = yunet.detect([image for small in tiny for image in (draw_cabin(160, 120), small)])
    assert detections[1::2] == [[]] * len(tiny)


def test_tracker_state_round_trips(yunet, draw_cabin):
    tracker = DriverTracker(yunet)
    track_scenes(tracker, draw_cabin, [((160, 120), 3)])
    restored = DriverTracker(yunet)
    restored.state = TrackerState.deserialize(msgpack.unpackb(msgpack.packb(tracker.state.serialize())))
    assert track_scenes(restored, draw_cabin, [((0, 120), 10), ((160, 120), 1)]) == "-" * 10 + "D"


def test_tracking_imports_no_slow_module():
    code = (
        "import sys, input_pipeline.faces.tracking, input_pipeline.faces.yunet;"
        "import input_pipeline.shards, swin_flax.prepare;"
        "print(*sorted({'jax', 'scipy', 'pooch', 'tensorflow_datasets'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


@pytest.mark.parametrize(
    ("detector_name", "quarter_turns"), [("yunet", 1), ("yunet", 2), ("yunet", 3), ("retinaface", 2)]
)
def test_find_drivers_corrects_orientation(request, detector_name, cabin_frames, quarter_turns):
    detector, images = request.getfixturevalue(detector_name), cabin_frames(250)
    rotated = [np.ascontiguousarray(np.rot90(image, quarter_turns)) for image in images]
    results = ImageDriverFinder(detector).find_drivers(rotated, range(len(images)))
    for (image, face), expected_image, expected in zip(results, images, find_drivers(detector, images), strict=True):
        np.testing.assert_array_equal(image, expected_image)
        np.testing.assert_allclose(face.landmarks, expected.landmarks, atol=0.03 * expected.width)


def test_tracker_corrects_orientation_that_changes_in_recording(tmp_path, yunet, cabin_frames):
    image = cv2.resize(cabin_frames(1000)[0], (320, 240))
    video = Video(write_video(tmp_path / "a.mov", [image[::-1, ::-1]] * 8 + [image] * 6, rate=4, codec="png"))
    tracker = DriverTracker(yunet)
    tracker.scan_recording(video)
    results = track_driver(video, tracker, lambda index: True)
    assert [frame.index for frame, upright, face in results if not (face and np.array_equal(upright, image))] == []


@pytest.mark.parametrize(("seat", "expected"), [("right", "-" * 8 + "D" * 4), ("left", "P" * 12)])
def test_tracker_ignores_lone_face_in_other_seat(yunet, draw_cabin, seat, expected):
    assert track_scenes(DriverTracker(yunet, seat), draw_cabin, [((0, 140), 8), ((140, 140), 4)]) == expected
    assert bool(find_drivers(yunet, [draw_cabin(0, 140)], seat)[0]) == (seat == "left")


def test_tracker_ignores_unknown_passenger_in_unchanged_scene(yunet, draw_cabin):
    def draw_cabin_with_window(*sizes):
        return np.vstack([draw_cabin(*sizes), np.full((120, 400, 3), 255, np.uint8)])

    scenes = [((140, 0), 14), ((0, 140), 10), ((140, 140), 1)]
    assert track_scenes(DriverTracker(yunet), draw_cabin_with_window, scenes) == "D" * 14 + "-" * 10 + "D"


@pytest.mark.parametrize(
    ("seat", "scenes", "expected"),
    [
        (None, [((160, 120), 7)], True),
        (None, [((160, 0), 20), ((160, 120), 14)], True),
        (None, [((160, 120), 3), ((160, 0), 4), ((160, 120), 3)], False),
        (None, [((160, 120), 7), ((160, 0), 30)], False),
        (None, [((180, 80), 7)], False),
        ("largest", [((160, 120), 7)], False),
    ],
    ids=["passenger", "late passenger", "passers-by", "passenger left", "back seat", "seat given"],
)
def test_tracker_reports_ambiguous_driver(yunet, draw_cabin, seat, scenes, expected):
    tracker = DriverTracker(yunet, seat)
    track_scenes(tracker, draw_cabin, scenes)
    assert tracker.is_ambiguous == expected


@pytest.mark.parametrize("solo_frame_count", [0, 50])
def test_tracker_rejects_ambiguous_recording(tmp_path, yunet, draw_cabin, solo_frame_count):
    path = write_video(
        tmp_path / "a.avi", [draw_cabin(160, 0)] * solo_frame_count + [draw_cabin(160, 110)] * 30, rate=4
    )
    with pytest.raises(AmbiguousDriverError, match=r"a\.avi.*--driver"):
        track_file(path, yunet)
    assert all(face.center[0] > 200 for face in track_file(path, yunet, "largest", stride=4))


def test_find_drivers_rejects_run_of_ambiguous_images(yunet, draw_cabin):
    two_faces, one_face = draw_cabin(160, 120), draw_cabin(160, 0)
    assert all(find_drivers(yunet, [two_faces] * 4 + [one_face, two_faces]))
    with pytest.raises(AmbiguousDriverError, match="--driver"):
        find_drivers(yunet, [two_faces] * 5)


@pytest.mark.parametrize("cabin_track", [0, 1])
def test_scan_recording_selects_track_with_face(tmp_path, yunet, draw_cabin, cabin_track):
    tracks = [[make_noise_image(seed, (240, 400, 3)) for seed in range(3)]]
    tracks.insert(cabin_track, [draw_cabin(160, 0)] * 3)
    assert [bool(face) for face in track_file(write_video(tmp_path / "a.mp4", *tracks), yunet)] == [True] * 3


def test_tracker_state_reads_released_format(yunet, draw_cabin):
    faces = [find_drivers(yunet, [draw_cabin(160, 120)], seat)[0] for seat in ("right", "left")]
    stored = {"votes": 5, "rival_votes": 0, "seen_at": 0.0, "surveyed_at": 0.0}
    tracker = DriverTracker(yunet)
    tracker.state = TrackerState.deserialize(
        stored | {"faces": [[f.box.tolist(), f.landmarks.tolist()] for f in faces]}
    )
    assert tracker.state.vote_count == 5
    assert track_scenes(tracker, draw_cabin, [((0, 120), 6), ((160, 120), 1)]) == "-" * 6 + "D"


def test_scan_recording_rejects_ambiguous_video_with_one_key_frame(tmp_path, yunet, draw_cabin):
    video = Video(write_video(tmp_path / "a.mp4", [draw_cabin(160, 110)] * 40, rate=4, codec="libx264"))
    assert len(list(video.sample_frames())) == 1
    with pytest.raises(AmbiguousDriverError):
        DriverTracker(yunet).scan_recording(video)


def test_tracker_recovers_eye_line_of_tilted_face(yunet, cabin_frames):
    (image,) = cabin_frames(1000)
    rotation = cv2.getRotationMatrix2D((320, 240), 40, 1)
    tracker, tilted = DriverTracker(yunet), cv2.warpAffine(image, rotation, (640, 480))
    faces = [*find_drivers(yunet, [tilted]), *(tracker.update(tilted, index / 10)[1] for index in range(4))]
    expected = find_drivers(yunet, [image])[0].rotate(rotation)
    for face in faces:
        np.testing.assert_allclose(face.landmarks[:2], expected.landmarks[:2], atol=0.07 * expected.width)
