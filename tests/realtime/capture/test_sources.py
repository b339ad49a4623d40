"""Streams come from a server of the test's own, on loopback."""

import contextlib
import http.server
import itertools
import threading
import time

import cv2
import numpy as np
import pytest

from swin_flax.core.errors import UserError
from swin_flax.realtime.capture import sources
from swin_flax.realtime.capture.sources import CaptureSource
from tests.media_files import make_indexed_frames, write_video


@pytest.fixture(autouse=True)
def _shorten_timeouts(monkeypatch):
    monkeypatch.setattr(sources, "_FRAME_TIMEOUT_SECONDS", 0.4)
    monkeypatch.setattr(sources, "_RECONNECT_SECONDS", 0.1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextlib.contextmanager
def run_http_server(handle_request):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(ConnectionError):
                handle_request(self)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def send_mjpeg(request, gray_levels, interval=0.01):
    request.send_response(200)
    request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
    request.end_headers()
    for gray_level in gray_levels:
        jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), gray_level, np.uint8))[1].tobytes()
        request.wfile.write(
            b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
        )
        time.sleep(interval)


def test_live_source_gives_slow_reader_newest_frame():
    with run_http_server(lambda request: send_mjpeg(request, itertools.cycle(range(256)))) as address:
        source, frames = CaptureSource(f"http://{address}/", retry_seconds=5), []
        start_time = time.monotonic()
        for frame in itertools.islice(source, 6):
            frames.append(frame)
            elapsed = time.monotonic() - start_time
            time.sleep(0.15)
    assert source.is_live
    assert source.dropped_count > 10
    assert int(frames[-1].image.mean()) > 15
    assert frames[-1].time == pytest.approx(elapsed, abs=0.3)  # FFmpeg's made-up 25 fps would give four times this.


def test_live_source_reconnects_until_retry_timeout():
    request_indices = itertools.count()

    def handle_request(request):
        request_index = next(request_indices)
        return (
            send_mjpeg(request, [50 if request_index == 0 else 200] * 30)
            if request_index in (0, 8)
            else request.send_error(503)
        )

    frames = []
    with run_http_server(handle_request) as address, pytest.raises(UserError, match="--retry-seconds") as error:
        frames.extend(CaptureSource(f"http://me:secret@{address}/?key=secret", retry_seconds=2.5))
    assert "secret" not in str(error.value)
    levels = [None if frame.image is None else round(frame.image.mean(), -1) for frame in frames]
    assert [gray_level for gray_level, _ in itertools.groupby(levels)] == [50, None, 200, None]
    assert (np.diff([frame.time for frame in frames]) >= 0).all()


def send_file(request, content, has_length=True):
    request.send_response(200)
    if has_length:
        request.send_header("Content-Length", str(len(content)))
    request.end_headers()
    request.wfile.write(content)


@pytest.mark.parametrize("name", ["clip.mkv", "clip.ts", "clip.h264"])
def test_source_reads_served_file_completely_and_once(tmp_path, name):
    content = write_video(tmp_path / name, make_indexed_frames(40), rate=10, codec="libx264").read_bytes()
    with run_http_server(lambda request: send_file(request, content)) as address:
        source = CaptureSource(f"http://{address}/{name}", retry_seconds=0)
        assert list(source.video.sample_frames())
        assert [frame.time for frame in source] == pytest.approx(np.arange(40) / 10)
    assert not source.is_live


def test_source_does_not_replay_served_file_of_unknown_size(tmp_path):
    content = write_video(tmp_path / "clip.ts", make_indexed_frames(20), codec="libx264").read_bytes()
    frames = []
    with run_http_server(lambda request: send_file(request, content, has_length=False)) as address:
        source = CaptureSource(f"http://{address}/clip.ts", retry_seconds=0.5)
        with pytest.raises(UserError, match="file of unknown size"):
            frames.extend(itertools.islice(source, 100))
    assert 10 < source.dropped_count + sum(frame.image is not None for frame in frames) <= 20


def test_source_reads_url_with_non_utf8_metadata(tmp_path):
    def configure(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "cafXX"

    content = write_video(tmp_path / "a.mkv", make_indexed_frames(3), configure=configure).read_bytes()
    assert content.count(b"cafXX") == 2
    with run_http_server(lambda request: send_file(request, content.replace(b"cafXX", b"caf\xe9\xff"))) as address:
        assert len(list(CaptureSource(f"http://{address}/a.mkv", retry_seconds=0))) == 3


def test_source_rejects_failing_url_without_retry():
    with run_http_server(lambda request: request.send_error(404)) as address, pytest.raises(UserError, match="404"):
        CaptureSource(f"http://{address}/", retry_seconds=60)


@pytest.mark.parametrize(
    ("name", "message"), [("97", "Cannot open camera 97"), ("a.png", "predict"), ("a.mp4", "No such")]
)
def test_source_rejects_invalid_location(name, message):
    with pytest.raises(UserError, match=message):
        CaptureSource(name, retry_seconds=0)


def test_source_downscales_frames_and_samples(tmp_path):
    video = write_video(tmp_path / "4k.mp4", [np.zeros((2160, 3840, 3), np.uint8)] * 2)
    source = CaptureSource(str(video), retry_seconds=0)
    assert {image.shape for image in (*source.video.sample_frames(), *(frame.image for frame in source))} == {
        (1080, 1920, 3)
    }
