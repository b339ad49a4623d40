"""Parts and drivers, through the prepare command."""

import pytest

from input_pipeline.preparation import extraction, pipeline
from swin_flax.core.errors import UserError
from tests.media_files import decode_frame_index, make_indexed_frames, read_all_records, write_file, write_video


def test_prepare_requires_seat_for_two_persistent_faces(tmp_path, prepare, yunet, test_data_directory):
    write_file(tmp_path / "in/a.gif", (test_data_directory / "clips/two_faces.gif").read_bytes())
    manifest = write_file(tmp_path / "in/manifest.csv", "path,label\na.gif,alert\n")
    with pytest.raises(UserError, match=r"a\.gif.*--driver"):
        prepare("manifest", manifest, "--test-share", "1")
    assert read_all_records(prepare("manifest", manifest, "--test-share", "1", "--driver", "right"))


@pytest.mark.parametrize("pattern", ["*-1.msgpack", "*.json"])
def test_prepare_extracts_damaged_part_again(tmp_path, prepare, monkeypatch, pattern):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_video(tmp_path / "in/a.avi", make_indexed_frames(12))
    manifest = write_file(tmp_path / "in/manifest.csv", "path,label\na.avi,open\n")
    arguments = ("manifest", manifest, "--cropped", "eye", "--test-share", "1", "--every", "1")
    monkeypatch.setattr(extraction, "FRAMES_PER_PART", 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "write_shards", interrupt)
        prepare(*arguments)
    (path,) = tmp_path.glob(f"shards.preparing/parts/{pattern}")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    assert [decode_frame_index(record) for record in read_all_records(prepare(*arguments))] == list(range(12))
