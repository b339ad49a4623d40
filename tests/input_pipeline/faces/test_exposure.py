import cv2
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from input_pipeline.faces.exposure import ExposureNormalizer
from input_pipeline.faces.search import ImageDriverFinder
from input_pipeline.faces.tracking import DriverTracker, TrackerState
from tests.media_files import darken_image, make_noise_image


def draw_square(left):
    image = np.full((96, 160, 3), 100, np.uint8)
    image[32:64, left : left + 32] = 250
    return image


def test_exposure_normalizer_returns_normal_frames_unchanged(cabin_frames, yunet):
    for frame in cabin_frames(100):
        assert ImageDriverFinder(yunet, "largest").find_drivers([frame], [0])[0][0] is frame
        tracker = DriverTracker(yunet, "largest")
        assert all(tracker.update(frame, time)[0] is frame for time in (0, 0.1))


def test_exposure_normalizer_gain_is_continuous():
    levels = [int(ExposureNormalizer().normalize_frame(np.full((9, 9, 3), x, np.uint8)).max()) for x in range(13, 256)]
    assert levels[0] == 200
    assert np.abs(np.diff(levels)).max() <= 4


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([1, 7, 40]), st.sampled_from([1, 40]), st.integers(1, 256)), max_size=5))
def test_exposure_normalizer_accepts_any_size_and_level(frames):
    normalizer = ExposureNormalizer()
    for index, (height, width, divisor) in enumerate(frames):
        image = (make_noise_image(index, (height, width, 3)) / divisor).astype(np.uint8)
        result = normalizer.normalize_frame(image, index // 2 / 30, image[:0])
        assert (result.shape, result.dtype) == (image.shape, np.uint8)


def test_exposure_normalizer_averages_noise_but_not_motion():
    normalizer, rng = ExposureNormalizer(), np.random.default_rng(0)
    frames = [darken_image(draw_square(16 if index < 20 else 112), 0.2, 3, rng) for index in range(21)]
    first, *_, static, moved = (normalizer.normalize_frame(frame, index / 30) for index, frame in enumerate(frames))
    assert static[:24].std() < 0.7 * first[:24].std() < 0.5 * 4 * frames[0][:24].std()
    assert moved[36:60, 20:44].mean() == pytest.approx(moved[:24].mean(), abs=5)
    assert moved[36:60, 116:140].mean() == pytest.approx(static[36:60, 20:44].mean(), abs=5)


@pytest.mark.parametrize("has_lamp", [False, True])
def test_driver_search_brightens_dark_face(cabin_frames, yunet, has_lamp):
    (frame,) = cabin_frames(1000)
    ((_, expected),) = ImageDriverFinder(yunet).find_drivers([frame], [0])
    dark = darken_image(frame, 0.04, 0.5, np.random.default_rng(0))
    if has_lamp:
        cv2.circle(dark, (40, 40), 100, (255, 255, 255), cv2.FILLED)
    tracker = DriverTracker(yunet)
    tracked = [tracker.update(dark, index / 10) for index in range(3)][-1]
    for image, face in (tracked, *ImageDriverFinder(yunet).find_drivers([dark], [0])):
        assert face.compute_iou(expected) > 0.7
        assert image[face.region].mean() > 40


def test_driver_tracker_resumes_dark_video_with_identical_frames(cabin_frames, yunet):
    (frame,), rng = cabin_frames(1000), np.random.default_rng(0)
    frames = [darken_image(frame, 0.15, 3, rng) for _ in range(4)]
    tracker, resumed = DriverTracker(yunet), DriverTracker(yunet)
    for index, image in enumerate(frames[:2]):
        tracker.update(image, index / 30)
    resumed.state = TrackerState.deserialize(msgpack.unpackb(msgpack.packb(tracker.state.serialize())))
    for index, image in enumerate(frames[2:], 2):
        np.testing.assert_array_equal(tracker.update(image, index / 30)[0], resumed.update(image, index / 30)[0])
