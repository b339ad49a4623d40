import fractions

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from input_pipeline.media.file_types import UnreadableError
from input_pipeline.media.video import Video, _Clock
from tests.media_files import make_indexed_frames, make_noise_image, write_file, write_video

FRAMES = [make_noise_image(seed, (32, 48, 3)) for seed in range(40)]


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_video_applies_rotation(tmp_path, rotation):
    stored = [np.rot90(frame, -rotation // 90) for frame in FRAMES[:3]]
    video = Video(write_video(tmp_path / "é 1.MOV", stored, codec="png", rotation=rotation))
    np.testing.assert_array_equal([frame.to_rgb() for frame in video.read_frames()], FRAMES[:3])
    assert next(Video(video.name, max_side=24).read_frames()).to_rgb().shape == (16, 24, 3)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_video_keeps_timestamps_across_dropped_frames(tmp_path, suffix):
    timestamps = [0, 1, 2, 30, 31, 60]
    frames = list(Video(write_video(tmp_path / f"a{suffix}", FRAMES[:6], timestamps=timestamps)).read_frames())
    assert [frame.index for frame in frames] == list(range(6))
    np.testing.assert_allclose([frame.time for frame in frames], np.array(timestamps) / 30, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options"), [("a.avi", None), ("a.mkv", None), ("a.mp4", None), ("a.mp4", {"movflags": "faststart"})]
)
def test_video_rejects_truncated_file(tmp_path, name, options):
    path = write_video(tmp_path / name, FRAMES, options=options)
    assert len(list(Video(path).read_frames())) == len(FRAMES)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UnreadableError, match=name):
        list(Video(path).read_frames())


def test_video_rejects_playlist(tmp_path):
    write_video(tmp_path / "other.avi", FRAMES[:2])
    with pytest.raises(UnreadableError, match="playlist"):
        Video(write_file(tmp_path / "list.avi", "ffconcat version 1.0\nfile other.avi\n"))


def read_times(path):
    return [frame.time for frame in Video(path).read_frames()]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize(("hflip", "vflip"), [(True, False), (False, True)])
def test_video_applies_mirrored_display_matrix(tmp_path, degrees, hflip, vflip):
    def configure(stream):
        stream.set_display_rotation(degrees, hflip, vflip)

    video = Video(write_video(tmp_path / "a.mov", FRAMES[:2], codec="png", configure=configure))
    expected = [np.flip(np.rot90(frame, degrees // 90), int(hflip)) for frame in FRAMES[:2]]
    np.testing.assert_array_equal([frame.to_rgb() for frame in video.read_frames()], expected)
    np.testing.assert_array_equal(next(video.sample_frames()), expected[0])


def test_video_applies_oblique_rotation(tmp_path):
    image = np.zeros((101, 101, 3), np.uint8)
    image[49:52, 89:92] = 255  # 40 px to the right of the center.
    rotated = next(Video(write_video(tmp_path / "a.mov", [image], codec="png", rotation=30)).read_frames()).to_rgb()
    offset = np.argwhere(rotated[..., 0] > 127).mean(axis=0) - (np.array(rotated.shape[:2]) - 1) / 2
    np.testing.assert_allclose(offset, [-20, 34.6], atol=1)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize(("ratio", "width"), [("2", 96), ("2/3", 32)])
def test_video_applies_sample_aspect_ratio(tmp_path, suffix, ratio, width):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = fractions.Fraction(ratio)

    rotation = 90 if suffix == ".mp4" else 0
    path = write_video(tmp_path / f"a{suffix}", FRAMES[:5], codec="libx264", rotation=rotation, configure=configure)
    assert next(Video(path).read_frames()).to_rgb().shape[:2] == ((width, 32) if rotation else (32, width))


@pytest.mark.parametrize(
    ("starts", "length"), [((0, 0), 40), ((900, 0), 40), ((0, 108_000), 40), ((0,) * 12, 5)], ids=str
)
def test_video_continues_time_across_timestamp_restarts(tmp_path, starts, length):
    segments = [
        write_video(
            tmp_path / "segment.ts", FRAMES[:length], codec="libx264", timestamps=range(start, start + length)
        ).read_bytes()
        for start in starts
    ]
    times = read_times(write_file(tmp_path / "joined.ts", b"".join(segments)))
    assert (np.diff(times) > 0).all()
    np.testing.assert_allclose(times, np.arange(len(starts) * length) / 30, atol=1e-3)


def test_video_keeps_long_gap_in_continuous_container(tmp_path):
    assert read_times(write_video(tmp_path / "a.mkv", FRAMES[:2], timestamps=[0, 900])) == [0, 30]


@pytest.mark.parametrize("suffix", [".h264", ".avi", ".flv", ".ts", ".nut"])
def test_video_reads_b_frames_at_true_times(tmp_path, suffix):
    panning = [np.roll(FRAMES[0], shift, axis=1) for shift in range(20)]
    times = read_times(write_video(tmp_path / f"a{suffix}", panning, rate=10, codec="libx264"))
    np.testing.assert_allclose(times, np.arange(20) / 10, atol=1e-3)


def test_video_scales_10_bit_samples_in_16_bit_gray(tmp_path):
    gray = FRAMES[0][..., 0]
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 30, width=48, height=32, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(gray.astype(np.uint16) * 4, "gray16le")))
        container.mux(stream.encode())
    np.testing.assert_allclose(next(Video(tmp_path / "a.mkv").read_frames()).to_rgb()[..., 0], gray, atol=1)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_video_skips_damaged_packets_and_keeps_indices(tmp_path, thread_count):
    def configure(stream):
        stream.gop_size = 1

    path = write_video(tmp_path / "a.mp4", make_indexed_frames(30), codec="libx264", configure=configure)
    with av.open(str(path)) as container:
        packets = list(container.demux())
    content = bytearray(path.read_bytes())
    content[packets[10].pos : packets[13].pos] = b"\xff" * (packets[13].pos - packets[10].pos)
    video = Video(write_file(path, content), thread_count=thread_count)
    frames = list(video.read_frames())
    indices = [int(np.packbits(frame.to_rgb()[8, 4::8, 0] > 127)[0]) for frame in frames]
    assert indices == [frame.index for frame in frames] == [*range(10), *range(13, 30)]
    np.testing.assert_allclose([frame.time for frame in frames], np.array(indices) / 30, atol=1e-3)
    assert video.warnings == [f"{path} is damaged; skipping the frames that cannot be decoded."]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(mutations=st.lists(st.tuples(st.integers(-900, 900), st.integers(0, 255)), min_size=1, max_size=8))
def test_video_raises_only_unreadable_error_on_damage(tmp_path, suffix, mutations):
    content = bytearray(write_video(tmp_path / f"a{suffix}", FRAMES[:4]).read_bytes())
    for offset, value in mutations:
        content[offset] = value
    try:
        video = Video(write_file(tmp_path / f"a{suffix}", content), max_side=64)
        images = [*video.sample_frames(), *(frame.to_rgb() for frame in video.read_frames())]
        assert {image.shape[2] for image in images} == {3}
    except UnreadableError as error:
        assert error.reason


@pytest.mark.parametrize("pattern", [(3, 1, 2), (4, 2, 1, 3), (1, 4, 3, 5, 2), (2, 2)])
def test_clock_keeps_duration_of_reordered_timestamps(pattern):
    clock = _Clock(frame_rate=10, max_jump=10)
    ticks = [0, *(start + tick for start in range(0, 60, len(pattern)) for tick in pattern)]
    times = [clock.advance(tick / 10) for tick in ticks]
    assert (np.diff(times) > 0).all()
    assert times[-1] == pytest.approx(6, abs=0.01)
