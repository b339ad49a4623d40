"""Writes the archive of stored files that test_stored_formats.py opens, with the code of a released commit.

    git worktree add ../72bd843 72bd843
    python tests/releases/write_fixtures.py ../72bd843 tests/releases/72bd843.tar.xz

The module paths and attributes in this file's strings are those of the released commits. Do not rename them.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import json
import os
import shlex
import shutil
import signal
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import av
import numpy as np
from PIL import Image

TRAINING_FLAGS = (
    "--config quickstart --config.data.dir=shards --config.model.backbone=swin_test --config.model.image_size=16 "
    "--config.data.batch_size=8 --config.train.steps_per_epoch=3 --config.train.log_steps=2 "
    "--config.train.report=false --config.model.hidden=8 "
)
COMMANDS = {
    "prepare_synthetic": "prepare --dataset synthetic --examples 24 --crops left_eye,right_eye,mouth --output shards",
    "prepare_manifest": "prepare --dataset manifest --source source.zip --detector haar --crops mouth --every 2 "
    "--workers 1",
    # Three streams of one size, with FiLM, AdamW, EMA and every random draw.
    "train": f"train {TRAINING_FLAGS} --workdir run --config.model.streams=left_eye,right_eye,mouth "
    "--config.optimizer.average=ema --config.data.augmentation=light "
    "--config.model.dropout=0.1 --config.model.drop_path=0.1 --config.train.epochs=4",
    # Two streams of different sizes, with a frozen stage, SGD and SWA.
    "sweep": f"sweep {TRAINING_FLAGS} --workdir sweep --config.model.streams=eye,mouth "
    "--config.model.sizes.mouth=16x32 --config.model.pretrained=converted --config.model.freeze=1 "
    "--config.model.fusion=attention --config.model.conditioning=concat --config.model.head=linear "
    "--config.data.grey=true --config.data.normalisation=unit --config.optimizer.name=sgd "
    "--config.optimizer.learning_rate=0.01 --config.optimizer.schedule=plateau --config.optimizer.average=swa "
    "--config.optimizer.swa_start_epoch=1 --config.train.epochs=2",
}


def import_attribute(module_name, attribute_name):
    return getattr(importlib.import_module(module_name), attribute_name)


def run_command(command_line):
    verb, *arguments = shlex.split(command_line)
    # Orbax in 61cac08 needs an absolute workdir.
    arguments = [str(Path(b).resolve()) if a == "--workdir" else b for a, b in itertools.pairwise(["", *arguments])]
    import_attribute(f"swin_flax.{verb}", "main")(arguments)


def run_until_preempted(command_line, step_count):
    """Runs a command, and sends it SIGTERM as it starts its `step_count`-th training step."""
    trainer_class, counter = import_attribute("swin_flax.training.loop", "Loop"), itertools.count(1)
    advance = getattr(trainer_class, "_advance")  # noqa: B009

    def advance_with_signal(*arguments):
        if next(counter) == step_count:
            signal.raise_signal(signal.SIGTERM)
        return advance(*arguments)

    with mock.patch.object(trainer_class, "_advance", advance_with_signal), contextlib.suppress(SystemExit):
        run_command(command_line)


def write_source_archive():
    """A zip file, because its members are identified by CRC and a directory's files by modification time."""
    draw_face = import_attribute("input_pipeline.datasets.drawn_faces", "draw_face")

    def draw_frame(seed):
        return draw_face(np.random.default_rng(seed), side=128)[0]

    def encode_image(seed):
        buffer = io.BytesIO()
        Image.fromarray(draw_frame(seed)).save(buffer, "JPEG")
        return buffer.getvalue()

    def encode_video(seed, frame_count, quantizer):
        buffer = io.BytesIO()
        with av.open(buffer, "w", "mp4") as container:
            stream = container.add_stream("mpeg4", 10, width=128, height=128, gop_size=frame_count)
            stream.codec_context.qmin = stream.codec_context.qmax = quantizer
            for index in range(frame_count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(draw_frame(seed), index // 4, 1))))
            container.mux(stream.encode())
        return buffer.getvalue()

    rows = ["path,label,subject,gender,split,weather"]
    rows += [f"{i}.jpg,{('alert', 'drowsy')[i % 2]},p{i // 2},F,{('train', 'test')[i // 2]},rain" for i in range(4)]
    rows += ["finished.mp4,alert,p2,M,validation,sun", "interrupted.mp4,drowsy,p3,M,train,sun"]
    members = {f"{index}.jpg": encode_image(index) for index in range(4)}
    members |= {"finished.mp4": encode_video(4, 4, 1), "interrupted.mp4": encode_video(5, 16, 8)}
    with zipfile.ZipFile("source.zip", "w") as archive:
        for name, content in (members | {"manifest.csv": "\n".join(rows)}).items():
            archive.writestr(zipfile.ZipInfo(name), content)


def write_prepared_data():
    run_command(COMMANDS["prepare_synthetic"])
    write_source_archive()
    run_command(f"{COMMANDS['prepare_manifest']} --output recordings")
    extraction = importlib.import_module("input_pipeline.preparation.extraction")
    write_part = getattr(extraction, "write_atomically")  # noqa: B009

    def write_first_parts(path, content):
        if path.name.endswith("-1.msgpack"):  # The smallest job runs last, and only that video has a second part.
            raise KeyboardInterrupt
        write_part(path, content)

    with (
        mock.patch.multiple(extraction, FRAMES_PER_PART=4, write_atomically=write_first_parts),
        contextlib.suppress(KeyboardInterrupt),
    ):
        run_command(f"{COMMANDS['prepare_manifest']} --output interrupted")
    assert len(list(Path("interrupted.preparing/parts").glob("*.json"))) == 2


def finish_copy(command_line, workdir):
    """Continues a copy of `workdir` with the release's code, and returns the copy."""
    copy = shutil.copytree(workdir, f"{workdir}_finished")
    run_command(f"{command_line} --workdir {copy}")
    return Path(copy)


def store_continuation(finished_run, directory):
    """Keeps the bundle and the log that a correct continuation reproduces."""
    result, config = (json.loads((finished_run / name).read_text()) for name in ("result.json", "config.json"))
    assert result["best_epoch"] == config["train"]["epochs"], "the bundle must come from the last step"
    shutil.copytree(finished_run / "model", directory)
    shutil.copy(finished_run / "metrics.jsonl", directory)


def write_models():
    run_until_preempted(COMMANDS["train"], step_count=6)
    store_continuation(finished_run := finish_copy(COMMANDS["train"], "run"), "bundle")
    shutil.rmtree(finished_run)
    shortened_run = finish_copy(f"{COMMANDS['train']} --config.train.epochs=2", "run")
    store_continuation(shortened_run, "checkpoint_average")
    shutil.rmtree(shortened_run)
    run_command("evaluate --model bundle --data shards --output evaluation --no-faces")
    run_command("convert_weights --model bundle --stream mouth --output converted")

    # The finished run has a zoom, in the release that has that setting.
    has_zoom = "model.eye_zoom" in import_attribute("swin_flax.config.settings", "SETTINGS")
    COMMANDS["sweep"] += " --grid model.eye_zoom 1.7x1.2 1" if has_zoom else " --seeds 1 0"
    run_until_preempted(COMMANDS["sweep"], step_count=6 + 4)
    finished_sweep = finish_copy(COMMANDS["sweep"], "sweep")
    (interrupted_run,) = (run for run in Path("sweep/runs").iterdir() if not (run / "result.json").exists())
    store_continuation(finished_sweep / "runs" / interrupted_run.name, "sweep_continuation")
    shutil.rmtree(finished_sweep)

    (finished_run,) = set(Path("sweep/runs").iterdir()) - {interrupted_run}
    for name, flags in (("float.onnx", ""), ("int8.onnx", "--int8 --data shards"), ("model.stablehlo", "")):
        run_command(f"export --model {finished_run} --output exports/{name} --format {name.split('.')[1]} {flags}")


def compute_expected_values():
    backbone = import_attribute("swin_flax", "create_backbone")("swin_test", 16, pretrained="converted")
    features = backbone(np.linspace(-2, 2, 16 * 16 * 3, dtype=np.float32).reshape(1, 16, 16, 3))
    build_backbone = import_attribute("swin_flax.models.registry", "build_backbone")
    flatten_tensors = import_attribute("swin_flax.weights.tensors", "to_flat")
    tensor_shapes = {
        name: {key: tensor.shape for key, tensor in flatten_tensors(build_backbone(name, rngs=None)).items()}
        for name in import_attribute("swin_flax.models.registry", "BACKBONES")
    }
    return {"commands": COMMANDS, "converted_features": features.tolist(), "tensor_shapes": tensor_shapes}


def remove_unneeded_files():
    for checkpoints in list(Path().glob("**/checkpoints")):
        for checkpoint in sorted(checkpoints.iterdir(), key=lambda path: int(path.name))[:-1]:
            shutil.rmtree(checkpoint)
    for directory in list(Path().glob("**/tensorboard")):  # Event files are named after the host.
        shutil.rmtree(directory)
    for path in [*Path().glob("*/contact_sheet.png"), Path("evaluation/report.html")]:
        path.write_bytes(b"")  # Large, and no command reads them.


def write_archive(output, local_paths):
    with tarfile.open(output, "w:xz") as archive:
        for path in sorted(path for path in Path().rglob("*") if path.is_file()):
            content = path.read_bytes()
            if path.suffix in (".json", ".txt", ".md", ".csv"):
                content = content.replace(f"{Path.cwd()}/".encode(), b"")
            assert not any(os.fsencode(local_path) in content for local_path in local_paths), path
            member = tarfile.TarInfo(path.as_posix())
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve(), help="a checkout of the released commit")
    parser.add_argument("output", type=lambda path: Path(path).resolve(), help="the .tar.xz file to write")
    arguments = parser.parse_args()
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(arguments.checkout))
    assert Path(import_attribute("swin_flax", "__file__")).is_relative_to(arguments.checkout)
    # StableHLO would otherwise store the paths of the source files.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_prepared_data()
        write_models()
        Path("expected.json").write_text(json.dumps(compute_expected_values()))
        remove_unneeded_files()
        write_archive(arguments.output, [directory, arguments.checkout, sys.prefix])


if __name__ == "__main__":
    main()
