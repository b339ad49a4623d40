"""Runs the code of docs/tutorial.md as it is written."""

import csv
import importlib
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import swin_flax
from input_pipeline.media.video import Video
from swin_flax.models.registry import BACKBONES
from swin_flax.realtime.sinks.writers import VideoWriter

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"
# Frames of the clip with open eyes, and with closed eyes.
CLIP_FRAMES = {"alert/p{:02}_morning.mp4": range(30, 36), "drowsy/p{:02}_night.mp4": range(210, 216)}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:jax2onnx")


def write_drives(clip, directory):
    """Five drivers are one clip at five levels of brightness."""
    frames = dict(zip(range(216), Video(clip).read_frames(), strict=False))
    for pattern, indices in CLIP_FRAMES.items():
        for driver in range(1, 6):
            (path := directory / pattern.format(driver)).parent.mkdir(parents=True, exist_ok=True)
            video = VideoWriter(path, 30)
            for position, index in enumerate(indices):
                video.write_frame(
                    (frames[index].to_rgb()[::2, ::2] * (1 - driver / 20)).astype(np.uint8), position / 30
                )
            video.close()


def test_tutorial_runs_from_videos_to_monitor(test_data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_drives(test_data_directory / "clips/long_closure.avi", tmp_path / "drives")
    built_in, names = dict(BACKBONES._registrations), {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        for _, verb, *arguments in map(shlex.split, code.splitlines() if language == "sh" else ()):
            monkeypatch.setattr(BACKBONES, "_registrations", dict(built_in))  # As in a new process.
            importlib.import_module(f"swin_flax.{verb}").main(arguments)
    assert names["result"] == json.loads(Path("runs/tiny/result.json").read_text())
    assert list(Path("heat_maps").rglob("*.png")) and list(Path("runs/comparison").iterdir())
    assert len(list(csv.DictReader(Path("frames.csv").read_text().splitlines()))) == 6
    with pytest.raises(swin_flax.UserError, match=r"tiny_conv.*--plugin"):
        swin_flax.load("runs/tiny")
