import csv
import dataclasses
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from input_pipeline.media.images import read_image
from input_pipeline.media.video import Video
from swin_flax import monitor
from swin_flax.core.errors import UserError
from swin_flax.realtime.policy.alert_policy import AlertPolicy
from swin_flax.realtime.records import Measurement
from swin_flax.realtime.settings import MonitorSettings
from swin_flax.realtime.sinks.display import AlarmPlayer
from swin_flax.realtime.sinks.output_files import claim_output_files
from swin_flax.realtime.sinks.overlay import ALARM_COLOR, STATE_COLORS


@pytest.fixture(autouse=True)
def _use_dummy_sdl_drivers(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")


@pytest.fixture
def blank_video(tmp_path, write_video):
    return write_video(tmp_path / "blank.mp4", [(np.full((48, 64, 3), 90, np.uint8), i / 10) for i in range(20)])


def read_events(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_monitor_writes_all_outputs_for_rotated_variable_rate_video(tmp_path, read_clip, write_video, capsys):
    frames = [f for i, f in enumerate(read_clip("long_closure.avi", 0, 12, every=2)) if i % 5 in (0, 1, 3)]
    video = write_video(tmp_path / "phone.mp4", [(np.rot90(image), time) for image, time in frames], rotation=-90)
    names = {
        "events": "e.jsonl",
        "csv": "f.csv",
        "video-out": "v.mp4",
        "summary": "s.json",
        "timeline": "t.png",
    }
    output_directory = tmp_path / "new"
    monitor.main([str(video), *(f"--{flag}={output_directory / name}" for flag, name in names.items())])

    alarm, closure = (
        event for event in read_events(output_directory / "e.jsonl") if event["type"] in ("alarm", "microsleep")
    )
    assert (closure["start"], closure["end"]) == pytest.approx((5.8, 9.4), abs=0.5)
    assert (alarm["start"], alarm["end"]) == (closure["start"], None)
    assert closure["during_yawn"] is True
    assert 1 <= alarm["raised_at"] - alarm["start"] < 1.2
    rows = list(csv.DictReader((output_directory / "f.csv").read_text().splitlines()))
    times = pytest.approx([time for _, time in frames], abs=2e-3)
    assert [float(row["time"]) for row in rows] == times
    banners = [(frame.time, frame.to_rgb()[2, -2]) for frame in Video(output_directory / "v.mp4").read_frames()]
    assert [time for time, _ in banners] == times
    assert [np.allclose(corner, ALARM_COLOR, atol=25) for _, corner in banners] == [row["alarm"] == "1" for row in rows]
    summary = json.loads((output_directory / "s.json").read_text())
    assert (summary["frames"], summary["events"]["yawn"], summary["events"]["alarm"]) == (len(frames), 1, 1)
    assert (read_image(output_directory / "t.png") == ALARM_COLOR).all(axis=-1).sum() > 1000
    assert "ALARM" in capsys.readouterr().out


def test_monitor_keeps_results_of_truncated_file(tmp_path, clips):
    content = (clips / "long_closure.avi").read_bytes()
    (tmp_path / "cut.avi").write_bytes(content[: int(0.43 * len(content))])
    with pytest.raises(UserError, match="cut"):
        monitor.main([str(tmp_path / "cut.avi"), f"--events={tmp_path / 'e'}", f"--summary={tmp_path / 's'}"])
    assert [event["type"] for event in read_events(tmp_path / "e")][-5:] == [
        "alarm",
        "alert",
        "warning",
        "microsleep",
        "yawn",
    ]
    assert json.loads((tmp_path / "s").read_text())["frames"] > 200


def test_monitor_reports_video_without_face(blank_video, capsys):
    monitor.main([str(blank_video), "--detector=haar", "--events=-"])
    captured = capsys.readouterr()
    assert [json.loads(line)["type"] for line in captured.out.splitlines()] == ["warning", "face_lost"]
    assert "No face was found" in captured.err


def test_monitor_runs_paper_detector_and_rule(clips, tmp_path):
    monitor.main([str(clips / "head_turns.gif"), "--detector=haar", "--rule=paper", f"--summary={tmp_path / 's'}"])
    summary = json.loads((tmp_path / "s").read_text())
    assert summary["frames_with_face"] > 0
    assert summary["events"]["alarm"] == 0


def test_monitor_rejects_conflicting_outputs(blank_video, tmp_path):
    events, content = tmp_path / "e.jsonl", blank_video.read_bytes()
    events.write_text("mine")
    for source, flags, message in [
        (blank_video, [f"--events={events}"], "--overwrite"),
        (blank_video, [f"--video-out={blank_video}", "--overwrite"], "being read"),
        (blank_video, [f"--events={events}", f"--csv={events}", "--overwrite"], "another output"),
        (tmp_path / "absent.mp4", [f"--events={events}", "--overwrite"], "No such file"),
        (blank_video, [f"--video-out={tmp_path / 'v.txt'}"], "must end in"),
        (blank_video, ["--cam"], "--show"),
    ]:
        with pytest.raises(UserError, match=message):
            monitor.main([str(source), "--detector=haar", *flags])
    assert (events.read_text(), blank_video.read_bytes()) == ("mine", content)


def test_monitor_shows_window_with_cam_and_auxiliary_model(clips, trained_run, tmp_path, monkeypatch):
    import pygame

    screenshots = []
    monkeypatch.setattr(
        pygame.display, "flip", lambda: screenshots.append(pygame.surfarray.array3d(pygame.display.get_surface()))
    )
    flags = ["--show", "--cam", f"--model={trained_run}", "--gender=male", "--seconds=0.3", f"--csv={tmp_path / 'f'}"]
    monitor.main([str(clips / "long_closure.avi"), *flags])
    rows = list(csv.DictReader((tmp_path / "f").read_text().splitlines()))
    assert len(screenshots) == len(rows) == 9
    assert 0 < float(rows[-1]["drowsy"]) < 1
    gray_crops = screenshots[-1][:160, -160:-80]
    assert (gray_crops[..., 0] == gray_crops[..., 2]).all()


def test_alarm_player_has_distinct_sound_for_each_cause_and_level():
    import pygame

    player, result = AlarmPlayer(), AlertPolicy(MonitorSettings()).update(Measurement(0.0))
    alerts = [{"alert_cause": c, "alert_level": n} for c in ("closure", "distraction", "face_lost") for n in (1, 2, 3)]
    waveforms = set()
    for fields in (*alerts, {"is_unobserved": True}):
        player.write_result(dataclasses.replace(result, **fields))
        waveforms.add(pygame.mixer.Channel(0).get_sound().get_raw())
        player.write_result(dataclasses.replace(result, alert_level=2))
        assert not pygame.mixer.get_busy()
    assert len(waveforms) == len(alerts)


def test_monitor_rings_bell_when_face_stays_lost(tmp_path, read_clip, write_video, monkeypatch, capsys):
    monkeypatch.setenv("SDL_AUDIODRIVER", "absent")
    pytest.importorskip("pygame").mixer.quit()
    images = [image for image, _ in read_clip("long_closure.avi", 5.6, 6.1, every=3)]
    images += [np.full_like(images[0], 128)] * 40
    video = write_video(tmp_path / "drop.mp4", [(image, index / 10) for index, image in enumerate(images)])
    monitor.main([str(video), "--sound"])
    assert capsys.readouterr().err.count("\a") == 1


def test_monitor_reports_frozen_video(tmp_path, read_clip, write_video):
    images = [image for image, _ in read_clip("long_closure.avi", 0, 0.7, every=3)]
    images += [images[-1]] * 70
    video = write_video(tmp_path / "frozen.mp4", [(image, index / 10) for index, image in enumerate(images)])
    monitor.main([str(video), f"--summary={tmp_path / 's.json'}", f"--timeline={tmp_path / 't.png'}"])
    summary = json.loads((tmp_path / "s.json").read_text())
    assert summary["events"]["source_frozen"] == 1
    assert summary["seconds"]["unknown"] == pytest.approx(7, abs=0.3)
    timeline = read_image(tmp_path / "t.png")
    open_area, unknown_area = ((timeline == STATE_COLORS[state]).all(axis=-1).sum() for state in ("open", "unknown"))
    assert unknown_area > 6 * open_area


def test_monitor_times_closure_across_timestamp_restart(tmp_path, read_clip, write_video):
    images = [image for image, _ in read_clip("long_closure.avi", 6, 7.7, every=2)]
    segments = [
        write_video(tmp_path / f"{start}.ts", [(image, i / 15) for i, image in enumerate(images[start : start + 12])])
        for start in (0, 12)
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(path.read_bytes() for path in segments))
    monitor.main([str(tmp_path / "joined.ts"), f"--events={tmp_path / 'e'}"])
    alarm, _, closure = read_events(tmp_path / "e")
    assert (alarm["raised_at"], closure["start"], closure["end"]) == pytest.approx((1, 0, 1.5), abs=0.11)


def test_monitor_retries_failed_run_and_keeps_its_output(blank_video, tmp_path):
    output_directory = tmp_path / "out"
    argv = [str(blank_video), "--detector=haar", f"--events={output_directory / 'e.jsonl'}"]
    code = (
        "import os, sys; from swin_flax import monitor; from swin_flax.realtime.monitor import Monitor;"
        "Monitor.finish = lambda _: os._exit(9); monitor.main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", code, *argv], check=False).returncode == 9
    monitor.main(argv)
    event_types = {path.name: [event["type"] for event in read_events(path)] for path in output_directory.iterdir()}
    assert event_types == {"e.jsonl": ["warning", "face_lost"], "e.incomplete-1.jsonl": ["warning"]}
    with pytest.raises(UserError, match="--overwrite"):
        monitor.main(argv)


def test_monitor_rejects_output_that_another_process_writes(blank_video, tmp_path):
    events = tmp_path / "e.jsonl"
    with claim_output_files([events], "other.mp4", overwrite=False):
        events.write_text("in progress")
        argv = [blank_video, "--detector=haar", f"--events={events}", "--overwrite"]
        process = subprocess.run([sys.executable, "-m", "swin_flax.monitor", *argv], capture_output=True, check=False)
    assert (process.returncode, events.read_text()) == (2, "in progress")
    assert b"Another process" in process.stderr


def test_monitor_streams_events_and_stops_on_sigint_without_jax(clips):
    code = "import sys; from swin_flax import monitor; monitor.main(sys.argv[1:]); assert 'jax' not in sys.modules"
    flags = [clips / "long_closure.avi", "--events=-", "--show"]  # The window plays it at its own pace.
    with subprocess.Popen([sys.executable, "-c", code, *flags], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if json.loads(line)["type"] == "alarm")
        process.send_signal(signal.SIGINT)
        last = json.loads(process.stdout.readlines()[-1])
    assert process.returncode == 0
    assert last["type"] == "microsleep"
