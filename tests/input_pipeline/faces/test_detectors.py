import numpy as np
import pytest

from input_pipeline.faces.search import ImageDriverFinder, detect_faces
from input_pipeline.media.video import Video
from swin_flax.detectors import create_detector


def find_drivers(detector, images, seat=None):
    return [face for _, face in ImageDriverFinder(detector, seat).find_drivers(images, range(len(images)))]


@pytest.mark.parametrize("step", [20, pytest.param(1, marks=pytest.mark.slow)])
def test_retinaface_matches_yunet(cabin_frames, yunet, retinaface, step):
    frames = cabin_frames(step)
    first, second = (find_drivers(detector, frames) for detector in (yunet, retinaface))
    pairs = [(face, other) for face, other in zip(first, second, strict=True) if face and other]
    ious = np.array([face.compute_iou(other) for face, other in pairs])
    distances = [np.linalg.norm(face.landmarks - other.landmarks, axis=1).mean() / face.width for face, other in pairs]
    print(f"{sum(map(bool, first))} and {sum(map(bool, second))} of {len(frames)}; IoU", np.percentile(ious, [0, 50]))
    assert (ious > 0.7).sum() >= 0.99 * len(frames)
    assert np.median(ious) > 0.85
    assert np.median(distances) < 0.05


def test_retinaface_is_independent_of_batch_size(cabin_frames, retinaface):
    frames = cabin_frames(200)
    for frame, (batched,) in zip(frames, detect_faces(retinaface, frames), strict=True):
        ((single,),) = detect_faces(retinaface, [frame])
        np.testing.assert_allclose(single.landmarks, batched.landmarks, atol=0.01)


def test_retinaface_conversion_reproduces_cached_weights(retinaface, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from swin_flax.core.downloads import get_cache_directory
    from swin_flax.weights import retinaface as weights

    monkeypatch.setattr(weights, "get_cache_directory", lambda: tmp_path)
    weights.load_detector()
    converted, cached = (
        weights.read_tensor_file(directory / weights.CONVERTED_FILE) for directory in (tmp_path, get_cache_directory())
    )
    np.testing.assert_equal(converted, cached)


def test_haar_landmarks_match_yunet(test_data_directory, yunet):
    path = test_data_directory / "clips/long_closure.avi"
    frames = [frame.to_rgb() for frame in Video(path).read_frames() if frame.index % 50 == 0]
    detections = zip(find_drivers(create_detector("haar"), frames), find_drivers(yunet, frames), strict=True)
    pairs = [(haar, reference) for haar, reference in detections if haar]
    assert len(pairs) >= 0.7 * len(frames)
    assert np.median([haar.compute_iou(reference) for haar, reference in pairs]) > 0.6
    assert np.median([np.abs(haar.landmarks - other.landmarks).mean() / other.width for haar, other in pairs]) < 0.07
