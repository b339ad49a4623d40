import csv
import io
import logging
import os
import subprocess
import sys
import zipfile

import cv2
import jax
import numpy as np
import PIL.Image
import pytest
from flax import nnx

import swin_flax
from input_pipeline.datasets.synthetic_faces import draw_face
from input_pipeline.media.video import Video
from swin_flax import evaluate, explain, predict, prepare
from swin_flax.core.errors import UserError
from swin_flax.core.locks import lock_directory
from swin_flax.inference.examples import Example, classify_examples
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.weights.bundle import save_bundle
from swin_flax.weights.metadata import ModelInfo
from swin_flax.weights.tensors import get_state_dict
from tests.media_files import encode_image, make_noise_image, write_file, write_video


@pytest.fixture(scope="module")
def eye_model(tmp_path_factory):
    """Untrained, but with a head large enough that its outputs depend on the pixels."""
    architecture = Architecture("swin_test", {"eye": (16, 16)}, grey=True, normalisation="per_crop")
    classifier = Classifier(architecture, rngs=nnx.Rngs(0))
    classifier.head.output.kernel[...] *= 20
    directory = tmp_path_factory.mktemp("eye_model")
    save_bundle(directory, ModelInfo(architecture, ("open", "closed"), "closed"), get_state_dict(classifier))
    return str(directory)


def run_csv_command(command, capsys, *arguments):
    capsys.readouterr()
    command.main(list(map(str, arguments)))
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def run_evaluate(model, shards, output):
    evaluate.main(["--model", str(model), "--data", str(shards), "--output", str(output), "--no-faces"])
    with (output / "predictions.csv").open() as file:
        return {(row["source"], row["frame"]): float(row["probability"]) for row in csv.DictReader(file)}


def test_predict_equals_evaluate_on_eye_images(eye_model, test_data_directory, tmp_path, capsys):
    with zipfile.ZipFile(test_data_directory / "mrl_sample.zip") as archive:
        archive.extractall(tmp_path / "eyes", [name for name in archive.namelist() if name.endswith(".png")][::80])
    source = ["--source", str(tmp_path / "eyes"), "--output", str(tmp_path / "shards")]
    prepare.main(["--dataset", "mrl", *source, "--test-share", "1"])
    expected = run_evaluate(eye_model, tmp_path / "shards", tmp_path / "out")
    rows = run_csv_command(predict, capsys, "--model", eye_model, "--cropped", tmp_path / "eyes")
    actual = {("/".join(row["path"].split("/")[-2:]), row["frame"]): float(row["probability"]) for row in rows}
    assert len(actual) > 64 and np.ptp(list(actual.values())) > 0.1
    assert actual == pytest.approx(expected, abs=1e-5)


def test_predict_equals_evaluate_on_video(eye_model, trained_run, test_data_directory, tmp_path, capsys):
    clip = test_data_directory / "clips" / "long_closure.avi"
    (tmp_path / clip.name).symlink_to(clip.resolve())
    for model, label in ((eye_model, "closed"), (trained_run, "drowsy")):
        (tmp_path / "manifest.csv").write_text(f"path,label,gender,split\n{clip.name},{label},female,test\n")
        source = ["--source", str(tmp_path / "manifest.csv"), "--output", str(tmp_path / label)]
        prepare.main(["--dataset", "manifest", *source, "--every", "20"])
        expected = run_evaluate(model, tmp_path / label, tmp_path / f"{label}_out")
        rows = run_csv_command(predict, capsys, "--model", model, "--gender", "F", "--every", 20, clip)
        actual = {(clip.name, row["frame"]): float(row["probability"]) for row in rows if row["status"] == "ok"}
        assert len(actual) > 20 and actual.keys() == expected.keys()
        errors = np.abs([actual[key] - expected[key] for key in actual])  # Shards hold JPEG.
        assert errors.max() < 0.1 and errors.mean() < 0.01


def test_predict_writes_row_for_every_file(eye_model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in" / ".hidden").mkdir(parents=True)
    for name in ("=blank.png", "in/b.JPG", "in/.hidden/c.png", os.fsdecode(b"in/d\xff.png")):
        PIL.Image.new("RGB", (64, 64)).save(name)
    (tmp_path / "in" / "a.png").write_text("not an image")
    (tmp_path / "in" / "e.mp4").write_text("not a video")
    (tmp_path / "in" / "notes.txt").write_text("ignored")
    rows = run_csv_command(predict, capsys, "=blank.png", "--model", eye_model, "--detector", "haar", "in")
    assert [list(row.values()) for row in rows] == [
        ["'=blank.png", "0", "no_face", "", "", ""],
        ["in/a.png", "", "unreadable", "", "", ""],
        ["in/b.JPG", "0", "no_face", "", "", ""],
        ["in/d\\xff.png", "0", "no_face", "", "", ""],
        ["in/e.mp4", "", "unreadable", "", "", ""],
    ]
    rows = run_csv_command(predict, capsys, "--model", eye_model, "--cropped", "in")
    assert [row["status"] for row in rows] == ["unreadable", "ok", "ok", "unreadable"]
    assert rows[1]["predicted"] == ("closed" if float(rows[1]["probability"]) >= 0.5 else "open")


def test_predictor_compiles_once_for_any_input_count(eye_model, caplog):
    images = np.random.default_rng(0).integers(0, 256, (70, 24, 24, 3), np.uint8)
    predictor = swin_flax.load(eye_model)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        predictions, (first,), subset = (
            predictor.predict(value, cropped=True) for value in (images, images[0], list(images[:33]))
        )
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1
    assert (first, subset) == (predictions[0], predictions[:33]) and len(
        {value.probability for value in predictions}
    ) > 60
    assert first.probability == first.probabilities["closed"]


def test_classify_examples_requires_both_eyes_closed():
    class BrightnessModel:
        info = ModelInfo(Architecture("none", {"eye": (4, 4)}), ("open", "closed"), "closed")

        def predict_probabilities(self, images, gender):
            assert len(gender) == 4
            openness = images["eye"].mean(axis=(1, 2, 3)) / 100
            return np.stack([openness, 1 - openness], axis=1)

    def make_example(left, right):
        return Example(
            {"left_eye": np.full((4, 4, 3), left, np.uint8), "right_eye": np.full((4, 4, 3), right, np.uint8)}
        )

    examples = [None, make_example(10, 90), None, make_example(90, 10), make_example(10, 20), None]
    results = [
        (tag, None if value is None else round(value[1], 2))
        for tag, value in classify_examples(BrightnessModel(), enumerate(examples), 3)
    ]
    assert results == list(enumerate([None, 0.1, None, 0.1, 0.8, None]))


def test_predict_rejects_invalid_inputs_before_any_row(eye_model, trained_run, tmp_path, capsys):
    for arguments, message in [
        ([eye_model, tmp_path / "absent.png"], "no file or directory"),
        ([eye_model, tmp_path], "no images or videos"),
        ([eye_model, "--gender", "2", tmp_path], "not a gender"),
        ([eye_model, "--every", "0", tmp_path], "--every"),
        ([trained_run, "--cropped", tmp_path], "needs eyes, face, mouth"),
    ]:
        with pytest.raises(UserError, match=message):
            run_csv_command(predict, capsys, "--model", *arguments)
        assert not capsys.readouterr().out
    with pytest.raises(UserError, match="uint8"):
        swin_flax.load(eye_model).predict(np.zeros((8, 8, 3)), cropped=True)


def test_explain_draws_each_stream_and_frame(trained_run, test_data_directory, tmp_path, capsys):
    with PIL.Image.open(test_data_directory / "clips" / "head_turns.gif") as clip:
        for directory in ("a", "b"):
            (tmp_path / directory).mkdir()
            clip.convert("RGB").save(tmp_path / directory / "driver.png")
    PIL.Image.new("RGB", (64, 64)).save(tmp_path / "blank.png")
    arguments = ["--model", trained_run, tmp_path]
    expected = run_csv_command(predict, capsys, *arguments)
    rows = run_csv_command(explain, capsys, *arguments, "--output", tmp_path / "out")
    assert [row["status"] for row in rows] == ["ok", "ok", "no_face"]
    assert float(rows[0]["probability"]) == pytest.approx(float(expected[0]["probability"]), abs=1e-5)
    assert len({row["picture"] for row in rows[:2]}) == 2 and cv2.imread(rows[1]["picture"]).shape[1] > 1000
    assert run_csv_command(explain, capsys, *arguments, "--output", tmp_path / "out") == rows


def test_explain_accepts_crops_and_target_class(eye_model, tmp_path, capsys):
    PIL.Image.fromarray(draw_face(np.random.default_rng(0))[0][30:50, 25:45]).save(tmp_path / "eye.png")
    arguments = ["--model", eye_model, "--cropped", tmp_path / "eye.png", "--output", tmp_path, "--method", "cam"]
    figures = [
        cv2.imread(run_csv_command(explain, capsys, *arguments, "--class", value)[0]["picture"])[64:]
        for value in ("Open", "closed")
    ]
    assert not np.array_equal(figures[0][:, :230], figures[1][:, :230])
    with pytest.raises(UserError, match="open, closed"):
        run_csv_command(explain, capsys, *arguments, "--class", "yawn")


def test_packaged_model_predicts_without_jax_and_matches_explain(tmp_path, capsys):
    PIL.Image.fromarray(draw_face(np.random.default_rng(0))[0][30:50, 25:45]).save(tmp_path / "eye.png")
    script = "import sys; from swin_flax import predict; predict.main(sys.argv[1:]); assert 'jax' not in sys.modules"
    arguments = ["--cropped", str(tmp_path / "eye.png")]
    printed = subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True, text=True)
    (predicted,) = csv.DictReader(io.StringIO(printed.stdout))
    (explained,) = run_csv_command(explain, capsys, *arguments, "--output", tmp_path)
    assert float(predicted["probability"]) == pytest.approx(float(explained["probability"]), abs=0.05)


def test_predict_corrects_upside_down_video(test_data_directory, tmp_path):
    video = Video(test_data_directory / "clips/long_closure.avi")
    inverted = [frame.to_rgb()[::-1, ::-1] for frame in video.read_frames() if frame.index in range(190, 270, 10)]
    predictions = swin_flax.load().predict([write_video(tmp_path / "a.mp4", inverted, rate=3), inverted[0]])
    assert [prediction.predicted for prediction in predictions] == ["closed"] * 9


def test_predict_requires_seat_for_two_persistent_faces(test_data_directory, capsys):
    clip = test_data_directory / "clips/two_faces.gif"
    with pytest.raises(UserError, match="--driver"):
        run_csv_command(predict, capsys, clip, "--every", 5)
    assert {row["status"] for row in run_csv_command(predict, capsys, clip, "--every", 5, "--driver", "left")} == {"ok"}


def test_predict_reads_named_files_by_content_and_reports_ignored_files(tmp_path, caplog):
    image = write_file(tmp_path / "eye.dat", encode_image(make_noise_image(0)))
    video = write_video(tmp_path / "a.ts", [make_noise_image(0)] * 10, codec="libx264")
    unnamed_video = write_file(tmp_path / "drive", video.read_bytes())
    predictions = swin_flax.load().predict([image, unnamed_video, tmp_path], cropped=True, every=5)
    assert [(prediction.path.split("/")[-1], prediction.status) for prediction in predictions] == [
        (name, "ok") for name in ("eye.dat", "drive", "drive", "a.ts", "a.ts")
    ]
    assert "suffix: drive, eye.dat." in caplog.text


def test_load_rejects_triton_kernels_for_exported_model():
    with pytest.raises(UserError, match="kernels='triton'"):
        swin_flax.load(kernels="triton")


def test_explain_rejects_locked_output_and_can_be_retried(eye_model, tmp_path, capsys):
    image = write_file(tmp_path / "eye.png", encode_image(make_noise_image(0)))
    arguments = ["--model", eye_model, "--cropped", image, "--output", tmp_path / "out"]
    with lock_directory(tmp_path / "out"), pytest.raises(UserError, match="Another process"):
        run_csv_command(explain, capsys, *arguments)
    run_csv_command(explain, capsys, *arguments)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["eye.gradcam.png"]


@pytest.mark.parametrize(("example_count", "expected"), [(1, [32]), (1025, [1024, 1024])])
def test_classify_examples_enlarges_batches_on_accelerator(example_count, expected):
    batch_sizes = []

    class AcceleratorModel:
        info, on_accelerator = ModelInfo(Architecture("none", {"eye": (4, 4)}), ("open", "closed"), "closed"), True

        def predict_probabilities(self, images, gender):
            batch_sizes.append(len(gender))
            return np.full((len(gender), 2), 0.5)

    examples = [Example({"eye": make_noise_image(0)})] * example_count
    assert len(list(classify_examples(AcceleratorModel(), enumerate(examples)))) == example_count
    assert batch_sizes == expected
