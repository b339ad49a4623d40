import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from swin_flax.core.errors import UserError
from swin_flax.core.files import parse_versioned_json, write_atomically


def test_write_atomically_keeps_old_content_and_names_file_on_failure(tmp_path):
    path, limits = tmp_path / "table.csv", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*/table\.csv'"):
            write_atomically(path, bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_write_atomically_keeps_symlink_and_pipe(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", "text")
    assert (tmp_path / "target").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as threads:
        threads.submit(write_atomically, tmp_path / "pipe", "text")
        assert (tmp_path / "pipe").read_text() == "text"
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b"{}", b'{"format_version": NaN}', pytest.param(b"[" * 10**5, id="deep")]
)
def test_parse_versioned_json_rejects_damaged_content(content):
    with pytest.raises(UserError, match=r"^a\.json is damaged"):
        parse_versioned_json(content, 1, "a.json")
