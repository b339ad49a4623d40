import dataclasses
import functools
import hashlib
import http.server
import threading

import pytest

from input_pipeline.datasets import mrl
from swin_flax.core import downloads
from swin_flax.core.downloads import Download, fetch_detector_weights
from swin_flax.core.errors import UserError
from tests.media_files import write_file, write_images, zip_directory

CONTENT = b"weights"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a loopback server for tmp_path/served. The cache is tmp_path/cache."""
    monkeypatch.setattr(downloads, "get_cache_directory", lambda: tmp_path / "cache")
    monkeypatch.delenv(downloads.MODELS_ENV_VAR, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.fixture
def weights(server):
    return Download("face.onnx", f"{server}/face.onnx", hashlib.sha256(CONTENT).hexdigest())


def test_fetch_downloads_once_and_replaces_damaged_copy(tmp_path, weights):
    served = write_file(tmp_path / "served/face.onnx", CONTENT)
    write_file(tmp_path / "cache/face.onnx", b"damaged")
    assert fetch_detector_weights(weights).read_bytes() == CONTENT
    served.unlink()
    assert fetch_detector_weights(weights).read_bytes() == CONTENT


@pytest.mark.parametrize(("served", "cause"), [(None, "HTTPError"), (b"other", "its SHA-256 is wrong")])
def test_fetch_error_names_cache_directory(tmp_path, weights, served, cause):
    if served:
        write_file(tmp_path / "served/face.onnx", served)
    with pytest.raises(UserError, match=rf"{cause}.*Put face\.onnx in .*cache.*SWIN_FLAX_MODELS.*--detector haar"):
        fetch_detector_weights(weights)
    assert not (tmp_path / "cache/face.onnx").exists()


def test_fetch_prefers_and_verifies_models_directory(tmp_path, weights, monkeypatch):
    monkeypatch.setenv(downloads.MODELS_ENV_VAR, str(tmp_path / "models"))
    path = write_file(tmp_path / "models/face.onnx", CONTENT)
    assert fetch_detector_weights(weights) == path
    path.write_bytes(b"other")
    with pytest.raises(UserError, match="damaged or another version"):
        fetch_detector_weights(weights)


def test_prepare_downloads_mrl_without_source(tmp_path, server, prepare, monkeypatch):
    monkeypatch.setattr(mrl, "DOWNLOAD", dataclasses.replace(mrl.DOWNLOAD, url=f"{server}/mrl.zip"))
    with pytest.raises(UserError, match="give it as --source"):
        prepare("mrl", None)
    write_file(tmp_path / "served/mrl.zip", "<html>Please sign in to this network</html>")
    with pytest.raises(UserError, match="give it as --source"):
        prepare("mrl", None)
    names = [f"mrlEyes_2018_01/s000{n}/s000{n}_00001_0_0_{n % 2}_0_0_01.png" for n in (1, 2, 3)]
    zip_directory(write_images(tmp_path / "in", names), tmp_path / "served/mrl.zip")
    assert prepare("mrl", None).records("test")[0].subject == "s0001"
