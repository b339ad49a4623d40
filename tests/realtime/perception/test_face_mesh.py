import csv
import shutil
import zipfile

import cv2
import numpy as np
import pooch
import pytest

from input_pipeline.faces import yunet
from input_pipeline.media.images import read_image
from swin_flax.core import downloads
from swin_flax.core.errors import UserError
from swin_flax.realtime.monitor import Monitor
from tests.media_files import darken_image


@pytest.fixture(scope="module")
def read_pose(clips):
    """read_pose(subject, yaw, pitch) returns that image of Pointing'04."""
    with zipfile.ZipFile(clips.parent / "head_pose.zip") as archive:
        rows = csv.DictReader(archive.read("poses.csv").decode().splitlines())
        paths = {(row["subject"], int(row["yaw"]), int(row["pitch"])): row["path"] for row in rows}
        yield lambda *key: read_image(archive.read(paths[key]))


@pytest.mark.parametrize(("yaw", "pitch"), [(0, 0), (30, 0), (-45, 15), (0, -30), (15, 30)])
def test_face_mesh_measures_pose(read_pose, yaw, pitch):
    results = [Monitor().update(read_pose(subject, yaw, pitch), 0) for subject in ("p01", "p04", "p07", "p10", "p13")]
    assert np.mean([(result.yaw, result.pitch) for result in results], axis=0) == pytest.approx((yaw, pitch), abs=10)
    assert max(result.mouth_opening for result in results) < 0.15


def test_face_mesh_measures_clockwise_roll_as_positive(read_pose):
    image = read_pose("p01", 0, 0)
    size = image.shape[1::-1]
    rotated = cv2.warpAffine(image, cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), -20, 1), size)
    assert Monitor().update(rotated, 0).roll - Monitor().update(image, 0).roll == pytest.approx(20, abs=3)


@pytest.mark.parametrize(("seconds", "expected_count"), [(5, 1), (1.5, 0)])
@pytest.mark.parametrize(("subject", "glance"), [("p02", (-15, 15)), ("p05", (75, 15)), ("p07", (30, -30))])
def test_monitor_reports_glance_from_off_axis_pose(read_pose, subject, glance, seconds, expected_count):
    road, away = read_pose(subject, 30, 15), read_pose(subject, *glance)
    monitor, rng = Monitor(), np.random.default_rng(0)
    for index, image in enumerate([road] * 16 + [away] * round(4 * seconds) + [road] * 4):
        monitor.update(darken_image(image, 1, 1, rng), index / 4)
    monitor.finish()
    assert monitor.summary()["events"]["distraction"] == expected_count


def test_monitor_without_landmark_weights_names_directory_and_eyes_only(read_pose, tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise OSError

    shutil.copy(downloads.fetch_detector_weights(yunet.WEIGHTS), tmp_path)
    monkeypatch.setenv(downloads.MODELS_ENV_VAR, str(tmp_path))
    monkeypatch.setattr(downloads, "get_cache_directory", lambda: tmp_path / "cache")
    monkeypatch.setattr(pooch, "retrieve", fail_download)
    with pytest.raises(UserError, match=r"Put face_landmark\.tflite in .*cache.*--eyes-only"):
        Monitor()
    for monitor in (Monitor(eyes_only=True), Monitor(detector="haar")):
        result = monitor.update(read_pose("p01", 0, 0), 0)
        assert result.face is not None
        assert (result.yaw, result.mouth_opening) == (None, None)
        assert "yawn" not in monitor.summary()["events"]
