import json

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

import swin_flax
from input_pipeline.shards import Shards, decode_crop
from swin_flax import embed
from swin_flax.core.errors import UserError
from swin_flax.inference import embedding
from swin_flax.inference.examples import Example, build_model_input
from swin_flax.inference.jax_model import JaxModel
from swin_flax.inference.model import PACKAGED_ONNX


def read_embeddings(path):
    return np.array(pq.read_table(path)["embedding"].to_pylist(), np.float32)


def test_embed_writes_head_input_and_metadata_of_every_record(glasses_model, glasses_shards, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "ROW_GROUP_ROWS", 12)
    path = tmp_path / "new" / "a.parquet"
    embed.main([f"--model={glasses_model}", f"--data={glasses_shards.directory}", f"--output={path}", "--batch-size=6"])
    metadata, table = pq.read_metadata(path), pq.read_table(path)
    assert [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)] == [8, 3, 12, 12, 12, 4]
    assert json.loads(table.schema.metadata[b"swin_flax"])["class_names"] == ["2", "3", "4"]
    rows = {(row["source"], row["frame"]): row for row in table.drop_columns("embedding").to_pylist()}
    expected = {
        "source": "drive.mp4",
        "frame": 2,
        "time": 0.5,
        "split": "validation",
        "subject": "s9",
        "gender": "unknown",
    }
    assert rows["drive.mp4", 2] == expected | {"label": "4", "glasses": "tinted", "attribute_embedding": None}
    assert (rows["1.png", 0]["time"], rows["1.png", 0]["attribute_embedding"]) == (None, "mine")

    predictor = swin_flax.load(glasses_model)
    predictor.model.classifier.eval()
    actual = jax.nn.softmax(predictor.model.classifier.head(read_embeddings(path), None))
    for row, probabilities in list(zip(rows.values(), actual, strict=True))[11::5]:
        image = glasses_shards.directory.parent / row["source"]
        (prediction,) = predictor.predict(image, cropped=True, attributes={"glasses": row["glasses"]})
        np.testing.assert_allclose(probabilities, list(prediction.probabilities.values()), atol=1e-4)


def test_embed_averages_both_eyes_of_a_face(glasses_model, synthetic_shards, tmp_path):
    options = {"splits": "validation", "attributes": {"glasses": "yes"}, "batch_size": 6}
    row_count = embedding.embed_dataset(glasses_model, synthetic_shards, output=tmp_path / "a.parquet", **options)
    records, model = Shards(synthetic_shards).records("validation"), JaxModel(glasses_model)
    crops = {name: decode_crop(crop) for name, crop in records[-1].crops.items()}
    examples = [Example(crops, attributes=options["attributes"])] * 3
    left, right, *_ = model.compute_embeddings(*build_model_input(model.info.architecture, examples))
    assert row_count == len(records) and np.abs(left - right).max() > 0.01
    np.testing.assert_allclose(read_embeddings(tmp_path / "a.parquet")[-1], (left + right) / 2, atol=1e-5)


def test_embed_keeps_existing_output_unless_it_succeeds(glasses_model, glasses_shards, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = tmp_path / "a.parquet"
    path.write_text("earlier")
    for model, options, message in [
        (glasses_model, {"output": path}, "--overwrite"),
        (glasses_model, {"output": tmp_path}, "is a directory"),
        (glasses_model, {"output": path, "splits": ["holdout"]}, "no holdout examples"),
        (PACKAGED_ONNX, {"output": path}, "exported model"),
    ]:
        with pytest.raises(UserError, match=message):
            embedding.embed_dataset(model, glasses_shards, **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(embedding, "_embed_batch", interrupt)
        embedding.embed_dataset(glasses_model, glasses_shards, output=path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"
    assert embedding.embed_dataset(glasses_model, glasses_shards, output=path, overwrite=True, batch_size=6) == 51
