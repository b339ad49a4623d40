import fractions
import os

import av
import numpy as np
import pytest

from input_pipeline.media.video import Video


@pytest.fixture(scope="session")
def clips(test_data_directory):
    if "SWIN_FLAX_MODELS" not in os.environ:
        pytest.skip("set SWIN_FLAX_MODELS to the directory of the face detectors' weights")
    return test_data_directory / "clips"


@pytest.fixture(scope="session")
def read_clip(clips):
    """read_clip(name, start, end, every) yields (RGB frame, time)."""

    def read_frames(name, start=0, end=np.inf, every=1):
        for frame in Video(clips / name).read_frames():
            if frame.time > end:
                return
            if frame.time >= start and frame.index % every == 0:
                yield frame.to_rgb(), frame.time

    return read_frames


@pytest.fixture(scope="session")
def write_video():
    def write_frames(path, frames, rotation=0, codec="mpeg4", **container_flags):
        with av.open(str(path), "w", **container_flags) as container:
            stream = container.add_stream(codec, 30)
            stream.codec_context.time_base, stream.bit_rate = fractions.Fraction(1, 1000), 8_000_000
            if rotation:
                stream.set_display_rotation(rotation)
            for index, (image, time) in enumerate(frames):
                if not index:
                    stream.height, stream.width = image.shape[:2]
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
                frame.pts, frame.time_base = round(time * 1000), stream.codec_context.time_base
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return write_frames
