import os
import zipfile

import pytest

from input_pipeline.media.images import read_image
from input_pipeline.shards import Shards
from swin_flax import prepare as command
from swin_flax.core.downloads import MODELS_ENV_VAR
from swin_flax.detectors import create_detector


@pytest.fixture
def prepare(tmp_path):
    """prepare(dataset, source, *flags) runs the command and returns the shards."""

    def run_prepare(dataset, source, *flags, output="shards"):
        source_flags = ["--source", source] if source else []
        command.main(list(map(str, ["--dataset", dataset, *source_flags, "--output", tmp_path / output, *flags])))
        return None if "--folds" in flags and "--fold" not in flags else Shards(tmp_path / output)

    return run_prepare


@pytest.fixture(scope="session")
def yunet():
    if MODELS_ENV_VAR not in os.environ:
        pytest.skip(f"set {MODELS_ENV_VAR} to the directory of detector weights")
    return create_detector("yunet")


@pytest.fixture(scope="session")
def retinaface(yunet):
    return create_detector("retinaface")


@pytest.fixture(scope="session")
def cabin_frames(test_data_directory):
    """cabin_frames(step) is every step-th image of the yawn frames."""

    def read_frames(step):
        with zipfile.ZipFile(test_data_directory / "yawn_frames.zip") as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
            return [read_image(archive.read(name)) for name in names[::step]]

    return read_frames
