"""The Python interface of prepare, registered data sets, ordinal classes and attribute counts."""

import collections
import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.datasets.registry import DATASETS, read_dataset, register_dataset
from input_pipeline.preparation import shard_writer
from input_pipeline.shards import Shards
from swin_flax.core.errors import UserError
from swin_flax.prepare import prepare_dataset
from tests.media_files import make_indexed_frames, read_all_records, write_file, write_images, write_video

OPTIONS = {"cropped": "eye", "test_share": 1}


@pytest.fixture(autouse=True)
def _restore_registry():
    yield
    for name in [name for name in DATASETS if not DATASETS.resolve(name).is_built_in]:
        del DATASETS._registrations[name]


def write_class_directories(root, names):
    return write_images(root / "in", [f"{name}/a.png" for name in names])


def test_prepare_dataset_runs_plugin_twice_in_unguarded_script(tmp_path):
    script = """
        import gc, logging, os, random, signal, sys, threading
        import cv2, numpy
        from input_pipeline.datasets.dataset import Dataset, Item
        from input_pipeline.datasets.registry import register_dataset
        from swin_flax.prepare import prepare_dataset

        @register_dataset("2nd-study")
        def read(source):
            return Dataset([Item(path, path.split("/")[0].title()) for path in source.images()], cropped="eye")

        def get_state():
            loggers = [logging.getLogger(name) for name in ("", "swin_flax", "input_pipeline")]
            return (
                dict(os.environ), os.getcwd(), list(sys.path), cv2.getNumThreads(), gc.get_threshold(),
                random.getstate(), numpy.random.get_state()[1].tolist(), signal.getsignal(signal.SIGINT),
                [(logger.level, list(logger.handlers)) for logger in loggers], "jax" in sys.modules,
            )

        before = get_state()
        first, second = (prepare_dataset("2nd-study", sys.argv[1], output=name, test_share=1) for name in sys.argv[2:])
        print(first.class_names, first.fingerprint == second.fingerprint)
        print([index for index, value in enumerate(get_state()) if value != before[index]])
    """
    arguments = [write_class_directories(tmp_path, ("open", "closed")), tmp_path / "a", tmp_path / "b"]
    command = [sys.executable, write_file(tmp_path / "script.py", textwrap.dedent(script)), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "('open', 'closed') True\n[]\n", result.stderr


def test_prepare_dataset_matches_command(tmp_path, prepare):
    source = write_class_directories(tmp_path, ("open", "closed", "other"))
    expected = prepare("folder", source, "--cropped", "eye", "--test-share", "1", "--classes", "open,closed")
    shards = prepare_dataset(
        "folder", source, output=tmp_path / "b", classes=["Open", "closed"], seed=np.int64(0), **OPTIONS
    )
    assert shards.summary == expected.summary


@pytest.mark.parametrize(
    "arguments",
    [
        {"every": 0},
        {"every": 1.5},
        {"test_share": "0.2"},
        {"crops": ["nose"]},
        {"detector": "x"},
        {"tier": "eyes"},
        {"subject_pattern": "("},
    ],
)
def test_prepare_dataset_names_invalid_argument(tmp_path, arguments):
    with pytest.raises(UserError, match=f"--{next(iter(arguments)).replace('_', '-')}"):
        prepare_dataset("synthetic", output=tmp_path / "shards", **arguments)


def test_registered_dataset_generates_images(tmp_path):
    pixels = {"a": np.zeros((8, 8, 3), np.uint8), "b": np.ones((8, 8, 3))}

    @register_dataset("generated")
    def read(*, seed):
        items = [Item(path, label, f"seed{seed}", "F") for path, label in zip(pixels, ("open", "closed"), strict=True)]
        return Dataset(items, "eye", draw=lambda item: (pixels[item.path], None))

    with pytest.raises(UserError, match=r"test_prepare_dataset\.py.* float64 pixels"):
        prepare_dataset("generated", output=tmp_path / "shards", test_share=1, seed=3)
    pixels["b"] = pixels["b"].astype(np.uint8)
    shards = prepare_dataset("generated", output=tmp_path / "shards", test_share=1, seed=3)
    assert shards.count_categories("gender") == {"test": {"seed3": {"female": 2}}}


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda source: [Item("a.png", "open")], "it returned a list"),
        (lambda source: Dataset([Item("a.png", 7)]), "the label of a.png is 7"),
        (lambda source: Dataset([Item("a.png", "open")] * 2), "it lists a.png twice"),
        (lambda source: source.missing, "AttributeError"),
    ],
)
def test_broken_reader_error_names_file_and_interface(tmp_path, read, message):
    register_dataset("broken")(read)
    with pytest.raises(UserError, match=rf"test_prepare_dataset\.py.*{message}.*Expected a function read\(source\)"):
        read_dataset("broken", tmp_path)


def test_registry_protects_and_lists_built_in_names(tmp_path):
    with pytest.raises(UserError, match="is built in"):
        register_dataset("cew", expects="something else")(lambda source: None)
    with pytest.raises(UserError, match="closedLeftEyes"):
        read_dataset("cew", tmp_path)
    with pytest.raises(UserError, match=r"Did you mean yawdd.*--plugin"):
        read_dataset("yawd", tmp_path)


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [
        (("10", "9", "1", "2,5"), (), {"1": 1, "2,5": 2.5, "9": 9, "10": 10}),
        (("kss-9", "kss-10"), (), {"kss-9": 9, "kss-10": 10}),
        (("-1", "1"), (1, 0, -1), {"-1": -1, "0": 0, "1": 1}),
        (("high", "low", "mid"), "low,mid,high", {"low": 0, "mid": 1, "high": 2}),
    ],
)
def test_ordinal_orders_classes_by_value(tmp_path, names, classes, expected):
    source = write_class_directories(tmp_path, names)
    shards = prepare_dataset("folder", source, output=tmp_path / "shards", ordinal=True, classes=classes, **OPTIONS)
    assert list(zip(shards.class_names, shards.class_values, strict=True)) == list(expected.items())
    assert all(record.source == f"{shards.class_names[record.label]}/a.png" for record in read_all_records(shards))
    assert shards.positive_class == (shards.class_names[1] if len(expected) == 2 else None)


@pytest.mark.parametrize(("names", "message"), [(("1", "high"), "'high' does not have"), (("7", "7.0"), "same value")])
def test_ordinal_rejects_classes_without_distinct_values(tmp_path, names, message):
    source = write_class_directories(tmp_path, names)
    with pytest.raises(UserError, match=message):
        prepare_dataset("folder", source, output=tmp_path / "shards", ordinal=True, **OPTIONS)


def test_ordinal_uses_three_levels_of_uta_rldd(tmp_path, prepare):
    for state in (0, 5, 10):
        write_video(tmp_path / f"in/01/{state}.mp4", make_indexed_frames(1))
    arguments = ("uta_rldd", tmp_path / "in", "--cropped", "eye", "--test-share", "1")
    shards = prepare(*arguments, "--ordinal")
    assert (shards.class_names, shards.class_values) == (("alert", "low_vigilance", "drowsy"), (0, 5, 10))
    assert not prepare(*arguments, "--overwrite").ordinal


def test_count_categories_agrees_with_records(tmp_path, monkeypatch):
    rows = ["0.png,open,p1,F,yes,a", "1.png,closed,p1,F,,b", "2.png,open,p2,M,no,c", "3.png,open,,F,no,d"]
    source = write_images(tmp_path / "in", [row[:5] for row in rows])
    write_file(source / "manifest.csv", "\n".join(["path,label,subject,gender,glasses,note", *rows]))
    subjects = write_file(tmp_path / "subjects.csv", "subject,gender,age\np1,F,old")
    monkeypatch.setattr(shard_writer, "_MAX_COUNTED_CATEGORIES", 3)
    shards = prepare_dataset("manifest", source, output=tmp_path / "shards", subjects=subjects, **OPTIONS)
    summary = json.loads(json.dumps(shards.summary))
    assert summary["splits"]["test"].pop("attributes")["note"] is None
    write_file(tmp_path / "shards/summary.json", json.dumps(summary))
    for counted in (shards, Shards(tmp_path / "shards")):
        for attribute in ("gender", "glasses", "note", "age"):
            expected = collections.defaultdict(collections.Counter)
            for record in shards.records("test"):
                expected[record.subject][record.get_category(attribute)] += 1
            assert counted.count_categories(attribute) == {"test": expected}
        assert counted.list_categories("glasses", "test") == ("no", "yes")
        with pytest.raises(UserError, match=r"no attribute 'hat'\. It has age, gender, glasses, note"):
            counted.count_categories("hat")


def test_prepare_command_reads_plugin_dataset_in_workers(tmp_path, prepare, monkeypatch):
    plugin = """
        from input_pipeline.datasets.dataset import Dataset, Item
        from input_pipeline.datasets.registry import register_dataset

        @register_dataset("study")
        def read(source):
            return Dataset([Item(path, path.removesuffix(".mp4")) for path in source.videos()], cropped="eye")
    """
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("swin_flax.core.plugins._loaded_plugins", {})
    for label in ("open", "closed"):
        write_video(tmp_path / f"in/{label}.mp4", make_indexed_frames(6))
    flags = ("--plugin", write_file(tmp_path / "study.py", textwrap.dedent(plugin)), "--workers", 2, "--test-share", 1)
    assert prepare("study", tmp_path / "in", *flags).summary["splits"]["test"]["labels"] == {"open": 2, "closed": 2}
