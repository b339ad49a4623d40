import zipfile

import pytest

from input_pipeline.datasets import source as source_module
from input_pipeline.datasets.source import open_source
from swin_flax.core.errors import UserError
from tests.media_files import write_file


@pytest.mark.parametrize("name", ["../escaped.png", "/absolute.png", "a\\..\\..\\escaped.png", "C:\\escaped.png"])
def test_open_source_rejects_member_outside_archive(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, b"x")
    with pytest.raises(UserError, match="points outside the archive"):
        open_source(tmp_path / "a.zip")


def test_open_source_rejects_oversized_and_partial_archives(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("open/a.png", bytes(2**21))
    monkeypatch.setattr(source_module, "MAX_READ_BYTES", 2**20)
    with pytest.raises(UserError, match="The limit is 200 times"):
        open_source(tmp_path / "a.zip")
    with pytest.raises(UserError, match="only partly downloaded"):
        open_source(write_file(tmp_path / "b.zip", (tmp_path / "a.zip").read_bytes()[:500]))


def test_open_source_decodes_macos_zip_names(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("ZoXXX/a.png", b"x")
    write_file(tmp_path / "a.zip", (tmp_path / "a.zip").read_bytes().replace(b"XXX", "e\u0308".encode()))
    assert open_source(tmp_path / "a.zip").read("Zoë/a.png") == b"x"


def test_open_source_follows_symlinks_without_looping(tmp_path):
    write_file(tmp_path / "elsewhere/a.png", b"x")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/open").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert list(open_source(tmp_path / "data").files) == ["open/a.png"]
