import csv
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from swin_flax import monitor
from swin_flax.core.errors import UserError
from swin_flax.core.locks import lock_directory
from tests.media_files import write_file, write_video
from tests.planted_study import AWAKE_VIDEO, PLANTED

RESULT_FILES = ("events.jsonl", "frames.csv")


@pytest.fixture
def study(planted_study, tmp_path):
    """A copy, whose results stay valid at their new location."""
    return shutil.copytree(planted_study, tmp_path / "study")


def run_batch(study, *flags):
    monitor.main([str(study / "videos"), f"--output={study / 'monitored'}", "--workers=1", *flags])


def run_replay(source, output, *flags):
    monitor.main([f"--replay={source}", f"--output={output}", "--workers=1", *flags])


def read_rows(root):
    return {row["path"]: row for row in csv.DictReader((root / "summary.csv").read_text().splitlines())}


def read_results(root):
    return {path.relative_to(root): path.read_bytes() for name in RESULT_FILES for path in root.rglob(name)}


def read_modification_times(root):
    return {path.parent.relative_to(root).as_posix(): path.stat().st_mtime_ns for path in root.rglob("summary.json")}


def wait_until(predicate, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_batch_writes_same_results_as_single_run(planted_study, tmp_path):
    rows = read_rows(planted_study / "monitored")
    assert {path: (row["status"], row["events_alarm"]) for path, row in rows.items()} == {
        path: ("ok", str(sum(end - start >= 1 for start, end in closures)))
        for path, (_, closures) in (PLANTED | {AWAKE_VIDEO: (0, [])}).items()
    }
    path, (events, frames) = "p02/drive.avi", RESULT_FILES
    monitor.main([str(planted_study / "videos" / path), f"--events={tmp_path / events}", f"--csv={tmp_path / frames}"])
    assert read_results(tmp_path) == read_results(planted_study / "monitored" / path)


def test_batch_lists_bad_files_and_continues(study):
    videos, root = study / "videos", study / "monitored"
    content = (videos / "p03/drive.avi").read_bytes()
    write_file(videos / "cut.avi", content[: len(content) // 2])
    write_file(videos / "=junk.mp4", "not a video" * 200_000)
    write_file(videos / "notes.txt", "ignored")
    (videos / "link.mp4").symlink_to("absent.mp4")
    os.mkfifo(videos / "pipe.mp4")
    damaged = write_video(videos / os.fsdecode(b"caf\xe9.mov"), [np.zeros((32, 32, 3), np.uint8)] * 4, codec="png")
    before, _, after = damaged.read_bytes().rpartition(b"\x89PNG")
    damaged.write_bytes(b"JUNK".join(before.rsplit(b"\x89PNG", 1)) + b"\x89PNG" + after)
    with pytest.raises(UserError, match=r"(?s)4 of 10 videos failed.*junk.mp4.*cut short.*link.mp4.*pipe.mp4"):
        run_batch(study)
    rows = read_rows(root)
    assert [path for path in rows if rows[path]["status"] != "ok"] == ["'=junk.mp4", "cut.avi", "link.mp4", "pipe.mp4"]
    assert "is damaged" in rows["caf\\xe9.mov"]["warnings"]
    frames = csv.DictReader((root / damaged.name / "frames.csv").read_text().splitlines())
    assert [row["frame"] for row in frames] == ["0", "1", "3"]
    assert len((root / "cut.avi/frames.csv").read_text().splitlines()) > 10


def test_batch_resumes_after_kill(study):
    root = study / "monitored"
    expected = read_results(root)
    for path in ("p01/drive.avi", "p03/drive.avi"):
        shutil.rmtree(root / path)
    finished = read_modification_times(root)
    command = [sys.executable, "-m", "swin_flax.monitor", study / "videos", f"--output={root}", "--workers=1"]
    with subprocess.Popen(command) as process:
        wait_until((root / "p01/drive.avi/frames.csv").exists)
        workers = psutil.Process(process.pid).children()
        process.kill()

    def has_ended(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, workers)))
    assert not (root / "p03/drive.avi").exists()
    run_batch(study)
    assert read_results(root) == expected
    assert finished.items() < read_modification_times(root).items()
    assert {row["status"] for row in read_rows(root).values()} == {"ok"}


def test_batch_repeats_changed_videos_and_truncated_results(study):
    root, changed, truncated = study / "monitored", "p04/unreviewed.avi", "p03/drive.avi"
    expected, before = read_results(root / truncated), read_modification_times(root)
    (root / truncated / "frames.csv").write_text("frame")
    write_video(study / "videos" / changed, [np.zeros((32, 32, 3), np.uint8)] * 3)
    with pytest.raises(UserError, match="another video"):
        run_batch(study)
    summary = json.loads((root / changed / "summary.json").read_text())
    (root / changed / "summary.json").write_text(json.dumps(summary | {"source": str(study / "videos" / changed)}))
    run_batch(study)
    after = read_modification_times(root)
    assert {path for path in after if after[path] != before.get(path)} == {
        changed,
        truncated,
        "p04/.unreviewed.avi.replaced-1",
    }
    assert (read_rows(root)[changed]["frames"], len(read_rows(root))) == ("3", 5)
    assert read_results(root / truncated) == expected


def test_batch_rejects_conflicting_flags_and_outputs(study):
    videos, root = str(study / "videos"), study / "monitored"
    user_table, before = write_file(study / "mine/summary.csv", "mine"), read_modification_times(root)
    for argv, message in [
        ([videos], "need --output"),
        ([videos, f"--output={root}", "--sleep-seconds=4"], "sleep_seconds=3.0, not 4.0"),
        ([videos, f"--output={root}", "--detector=haar"], "detector=None, not 'haar'"),
        ([videos, f"--output={root}", "--events=-"], "--events applies to one source"),
        ([videos, f"--output={root}", "--workers=0"], "--workers=0"),
        ([videos, f"--output={root}", "--model=absent"], "No trained model"),
        ([videos, f"--output={videos}"], "need a directory"),
        ([videos, f"--output={user_table.parent}"], "not from an earlier run"),
        ([videos, f"--output={study / 'new'}", f"--model={user_table}"], "is damaged"),
        ([str(user_table.parent), f"--output={root}"], "There is no video"),
        ([f"{videos}/absent.mp4", f"--output={root}"], "no file or directory"),
        ([f"--replay={root}", f"--output={root}"], "overlaps"),
        ([f"--replay={videos}", f"--output={root}"], "holds no"),
        ([f"--replay={root}", f"--output={study / 'new'}", "--driver=left"], "--driver changes the measurements"),
    ]:
        with pytest.raises(UserError, match=message):
            monitor.main(["--workers=1", *argv])
    with lock_directory(root), pytest.raises(UserError, match="Another process"):
        run_batch(study)
    assert (user_table.read_text(), read_modification_times(root)) == ("mine", before)


def test_replay_equals_direct_run_without_videos(study, tmp_path):
    root, flags = study / "monitored", ["--microsleep-seconds=0.5", "--closed-above=0.9"]
    monitor.main([str(study / "videos/p03/drive.avi"), f"--output={tmp_path / 'direct'}", *flags])
    shutil.rmtree(study / "videos")
    run_replay(root, tmp_path / "replayed")
    assert read_results(tmp_path / "replayed") == read_results(root)
    with pytest.raises(UserError, match="--overwrite"):
        run_replay(root, tmp_path / "replayed", *flags)
    run_replay(root, tmp_path / "replayed", "--overwrite", *flags)
    assert read_rows(tmp_path / "replayed")["p03/drive.avi"]["events_alarm"] == "1"
    assert read_results(tmp_path / "replayed/p03/drive.avi") == read_results(tmp_path / "direct/drive.avi")
    run_replay(tmp_path / "replayed", tmp_path / "inherited")
    assert read_results(tmp_path / "inherited") == read_results(tmp_path / "replayed")


def test_replay_lists_damaged_tables_and_continues(study, tmp_path):
    truncated, edited = (study / "monitored" / subject / "drive.avi/frames.csv" for subject in ("p01", "p02"))
    truncated.write_text("".join(truncated.read_text().splitlines(keepends=True)[:20]))
    edited.write_text(edited.read_text().replace(",", ";"))
    with pytest.raises(UserError, match=r"(?s)2 of 5 videos failed.*truncated.*saved by another program"):
        run_replay(study / "monitored", tmp_path / "replayed")
    assert [row["status"] for row in read_rows(tmp_path / "replayed").values()] == ["failed"] * 2 + ["ok"] * 3
