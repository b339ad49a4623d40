"""A study spliced from the real clips, with closures at known times."""

import itertools
import os

import numpy as np
import pytest

from input_pipeline.media.video import Video
from swin_flax import monitor
from tests.media_files import write_video

FRAME_RATE = 10
# Each video's duration and its planted closures, in seconds.
PLANTED = {
    "p01/drive.avi": (12, [(2, 4), (7, 10.5)]),
    "p02/drive.avi": (12, [(1, 3), (6, 8)]),
    "p03/drive.avi": (4, [(2, 2.7)]),
    "p04/unreviewed.avi": (3, [(1, 2.5)]),
}
AWAKE_VIDEO, AWAKE_SECONDS = "p03/awake.avi", 5


def read_images(clip, start, end):
    frames = itertools.takewhile(lambda frame: frame.time < end, Video(clip).read_frames())
    return [frame.to_rgb() for frame in frames if frame.time >= start and frame.index % 3 == 0]


def write_study(clips, root):
    """Writes the videos into `root`/videos, and the monitor's results into `root`/monitored."""
    states = [read_images(clips / "long_closure.avi", *times) for times in ((0, 1.2), (6.4, 7.6))]
    open_images, closed_images = (itertools.cycle(images + images[-2:0:-1]) for images in states)
    for index, (path, (seconds, closures)) in enumerate(PLANTED.items()):
        times = np.arange(seconds * FRAME_RATE) / FRAME_RATE
        images = [next(closed_images if any(a <= t < b for a, b in closures) else open_images) for t in times]
        write_video(root / "videos" / path, [image[:, :: (-1) ** index] for image in images], rate=FRAME_RATE)
    awake_images = read_images(clips / "lowered_lids.avi", 0, AWAKE_SECONDS)
    write_video(root / "videos" / AWAKE_VIDEO, awake_images, rate=FRAME_RATE)
    monitor.main([str(root / "videos"), f"--output={root / 'monitored'}", "--workers=2"])


@pytest.fixture(scope="session")
def planted_study(create_once, test_data_directory):
    if "SWIN_FLAX_MODELS" not in os.environ:
        pytest.skip("set SWIN_FLAX_MODELS to the directory of the face detectors' weights")
    return create_once("planted_study", lambda root: write_study(test_data_directory / "clips", root))
