"""The manual's commands, code and links."""

import csv
import importlib
import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from input_pipeline.media.video import Video
from swin_flax import __version__, monitor, prepare, train
from swin_flax.__main__ import VERBS
from swin_flax.config.experiments import load_experiment, split_overrides
from swin_flax.inference.model import PACKAGED_BUNDLE
from swin_flax.realtime.sinks.writers import VideoWriter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Training, downloads, licensed data, cameras and other hosts. These commands have only their flags checked.
SLOW_COMMAND_PATTERN = re.compile(
    r"^(train|sweep|convert_weights) |^prepare (?!.*--source)|NTHU|\.zip|^monitor (\d|\w+://)|\*|pooled/"
    r"|--dataset features|runs/(blinks|signals|frames)|--output data/monitored"  # The tests of sequences run these.
)


def find_code_blocks(language=r"\w*"):
    pages = [page for page in PAGES if page.name != "tutorial.md"]  # test_tutorial.py runs that page in order.
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def find_documented_commands():
    for block in find_code_blocks():
        for verb, rest in re.findall(r"(?:-m swin_flax\.|swin-flax )(\w+)([^>\n]*)", block.replace("\\\n", " ")):
            rest = re.sub(r"(\S*)\{(.*?)\}", lambda m: " ".join(m[1] + part for part in m[2].split(",")), rest)
            yield verb, shlex.split(rest, comments=True)


COMMANDS = list(find_documented_commands())
FAST_COMMANDS = [
    line for verb, arguments in COMMANDS if not SLOW_COMMAND_PATTERN.search(line := shlex.join([verb, *arguments]))
]


@pytest.fixture(scope="module")
def help_processes():
    def run_help(verb):
        command = [sys.executable, "-X", "importtime", "-m", "swin_flax", verb, "--help"]
        return subprocess.run(command, check=True, capture_output=True, text=True)

    return {verb: run_help(verb) for verb in VERBS}


def test_help_imports_no_slow_library(help_processes):
    for verb, process in help_processes.items():
        assert "usage:" in process.stdout and "--plugin" in process.stdout, verb
        assert not re.findall(r"\| +(jax|scipy|matplotlib|tensorflow_datasets)$", process.stderr, re.MULTILINE), verb


def test_documented_commands_use_existing_flags_and_configs(help_processes):
    assert {verb for verb, _ in COMMANDS} == set(VERBS)
    for verb, arguments in COMMANDS:
        overrides, other_arguments = split_overrides(arguments)
        flags = {argument.partition("=")[0] for argument in other_arguments if argument.startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", help_processes[verb].stdout)), (verb, arguments)
        if "--config" in flags:
            load_experiment(other_arguments[other_arguments.index("--config") + 1]).build_config(overrides)
        if flags & {"--list-rows", "--print-config"}:
            train.main(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def user_directory(create_once, test_data_directory, trained_run, synthetic_shards, tmp_path, monkeypatch):
    """A user's directory, with a small substitute for each file that the manual names."""

    def populate_directory(directory):
        for name in ("more_photos", "eye_images", "my_drives", "runs", "data"):
            (directory / name).mkdir(parents=True)
        video = VideoWriter(directory / "drive.mp4", 30)
        for frame in itertools.islice(Video(test_data_directory / "clips/long_closure.avi").read_frames(), 6):
            video.write_frame(frame.to_rgb(), frame.time)
        video.close()
        for name in ("photo.jpg", "more_photos/a.jpg", *(f"my_drives/{index}.jpg" for index in range(6))):
            Image.fromarray(frame.to_rgb()).save(directory / name)
        rows = (f"{index}.jpg,{('alert', 'drowsy')[index % 2]},{index // 2}\n" for index in range(6))
        (directory / "my_drives/manifest.csv").write_text("path,label,subject\n" + "".join(rows))
        with zipfile.ZipFile(test_data_directory / "mrl_sample.zip") as archive:
            for name in map(Path, [name for name in archive.namelist() if name.endswith(".png")][::40]):
                patches = directory / "eye_patches" / ("closed", "open")[int(name.name.split("_")[4])]
                patches.mkdir(parents=True, exist_ok=True)
                (patches / name.name).write_bytes(archive.read(name.as_posix()))
        shutil.copy(patches / name.name, directory / "eye_images")
        prepare.main(["--dataset=mrl", f"--source={directory / 'eye_patches'}", f"--output={directory / 'data/mrl'}"])
        data = {
            "data/cew": directory / "data/mrl",
            "data/mrl_sample": directory / "data/mrl",
            "data/nthu": synthetic_shards,
        }
        models = {"runs/mrl": PACKAGED_BUNDLE, "runs/mrl_swin": PACKAGED_BUNDLE, "runs/swt_dd_3s": trained_run}
        for name, target in (data | models).items():
            (directory / name).symlink_to(target)
        yawn_metadata = shutil.copytree(trained_run / "model", directory / "runs/yawn_3s") / "model.json"
        classes = {"class_names": ["no_yawn", "yawn"], "positive_class": "yawn"}
        yawn_metadata.write_text(json.dumps(json.loads(yawn_metadata.read_text()) | classes))
        rng = np.random.default_rng(0)
        runs = [
            f"runs/{conditioning}_s{seed}/predictions.csv"
            for conditioning in ("none", "film", "shuffled")
            for seed in range(3)
        ]
        for file in (directory / name for name in ("theirs.csv", *runs)):
            file.parent.mkdir(exist_ok=True)
            rows = (f"{index % 5},{index % 2},{(index % 2 + 2 * rng.random()) / 3}\n" for index in range(60))
            file.write_text("subject,label,probability\n" + "".join(rows))
        (directory / "study/p01").mkdir(parents=True)
        shutil.copy(directory / "drive.mp4", directory / "study/p01")
        (directory / "study/labels.csv").write_text("path,start,end,label\np01/drive.mp4,0,0.1,closure\n")
        (directory / "kss.csv").write_text("label,probability_3,probability_7,probability_9\n3,.6,.3,.1\n9,0,.2,.8\n")
        (directory / "subjects.csv").write_text("subject,gender\np01,F\n")
        (directory / "per_frame.csv").write_text("path,time,probability\np01/drive.mp4,0,0.9\np01/drive.mp4,0.1,0.1\n")
        monitor.main([str(directory / "study"), f"--output={directory / 'results/study'}"])

    monkeypatch.chdir(
        shutil.copytree(create_once("user_directory", populate_directory), tmp_path / "user_directory", symlinks=True)
    )


@pytest.mark.parametrize("line", FAST_COMMANDS)
def test_documented_command_runs(line, user_directory, capsys):
    verb, *arguments = shlex.split(line)
    capsys.readouterr()
    importlib.import_module(f"swin_flax.{verb}").main(arguments)
    stdout = capsys.readouterr().out
    assert stdout
    if verb in ("predict", "explain"):
        assert {row["status"] for row in csv.DictReader(stdout.splitlines())} == {"ok"}
    for flag in {"--output", "--events", "--video-out", "--timeline"} & set(arguments):
        assert Path(arguments[arguments.index(flag) + 1]).exists()


def test_fast_commands_cover_every_fast_verb():
    assert {line.split()[0] for line in FAST_COMMANDS} == set(VERBS) - {"train", "sweep", "convert_weights"}


def test_documented_python_reads_shards_and_predicts(user_directory, capsys):
    namespace = {"rgb_array": np.asarray(Image.open("photo.jpg"))}
    for block in find_code_blocks("python"):
        if "Shards(" in block or "swin_flax.load(" in block:
            exec(block, namespace)
    assert namespace["examples"][0]["label"] == namespace["record"].label
    assert capsys.readouterr().out.count(" ok ") == 8


def test_documented_python_runs_backbone_on_jax_array():
    (block,) = (block for block in find_code_blocks("python") if "backbone.mean" in block)
    namespace = {"images": jnp.zeros((1, 96, 224, 3), jnp.uint8)}
    exec(block.replace('"swin_tiny"', '"swin_test"').replace("pretrained=True", "pretrained=False"), namespace)
    assert namespace["features"].shape == (1, 16)


def test_version_flag_prints_package_version():
    assert (
        subprocess.check_output([sys.executable, "-m", "swin_flax", "--version"], text=True).split()[1] == __version__
    )
