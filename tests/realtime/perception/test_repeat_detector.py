import cv2
import numpy as np
import pytest

from input_pipeline.faces.face import Face
from input_pipeline.media.video import Video
from swin_flax.realtime.perception.repeat_detector import RepeatDetector

IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8), (160, 120))
FACE = Face(np.array([40.0, 30, 120, 110]), np.zeros((5, 2)))


def detect_repeats(images, face=FACE):
    detector = RepeatDetector()
    return [detector.update(image, face, index / 10) for index, image in enumerate(images)]


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_repeat_detector_tolerates_encoding(tmp_path, write_video, codec):
    path = write_video(tmp_path / "still.mp4", [(IMAGE, index / 10) for index in range(60)], codec=codec)
    assert all(detect_repeats(frame.to_rgb() for frame in Video(path).read_frames())[1:])


def test_repeat_detector_ignores_clock_outside_face():
    images = [cv2.putText(IMAGE.copy(), str(index), (0, 25), 0, 1, (255, 255, 255), 2) for index in range(30)]
    assert all(detect_repeats(images)[1:])
    assert not any(detect_repeats(images, face=None)[:10])


def test_repeat_detector_treats_sensor_noise_as_change():
    noise = np.random.default_rng(0).normal(0, 1, (30, *IMAGE.shape))
    assert not all(detect_repeats((IMAGE + noise).clip(0, 255).astype(np.uint8))[1:15])


@pytest.mark.parametrize("gain", [1, 0.1])
def test_repeat_detector_sees_change_of_eye_size(gain):
    image = cv2.convertScaleAbs(IMAGE, alpha=gain)
    changed = cv2.rectangle(image.copy(), (55, 52), (69, 59), (0, 0, 0), cv2.FILLED)
    assert detect_repeats([image, image, changed, changed, image[::2, ::2]]) == [False, True, False, True, False]
