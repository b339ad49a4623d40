"""Files from the real `torch.save`, read without PyTorch."""

import argparse
import collections
import enum
import pathlib
import sys

import numpy as np
import pytest

from swin_flax.core.errors import UserError
from swin_flax.weights.checkpoint import read_checkpoint, read_tensor_file

torch = pytest.importorskip("torch")

ANCHOR = "patch_embed.proj.weight"


class Phase(enum.Enum):
    TRAIN = 1


class Config(dict):
    pass


class History(list):
    pass


class FileCreator:
    """Unpickling it with `pickle.load` creates `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture(params=[(True, 2), (True, 5), (False, 2)], ids=["zip", "protocol_5", "legacy"])
def save(request, tmp_path):
    def save_content(content, name="checkpoint"):
        is_zip, protocol = request.param
        torch.save(content, tmp_path / name, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        return tmp_path / name

    return save_content


def test_read_tensor_file_equals_torch_for_dtypes_and_views(save, monkeypatch):
    base = torch.arange(120.0).reshape(2, 3, 4, 5) / 7
    tagged = base.clone()
    tagged.tag = "a tensor with an attribute"
    tensors = {
        **{str(dtype): base.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.long, torch.bool)},
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "view": base[1, :, ::2].transpose(0, 2),
        "scalar": base[1, 2, 3, 4],
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(base),
        "tagged": tagged,
    }
    path, expected = save(tensors), {name: x.float().numpy(force=True) for name, x in tensors.items()}
    monkeypatch.setitem(sys.modules, "torch", None)
    np.testing.assert_equal(read_tensor_file(path), expected)


def test_read_checkpoint_skips_objects_without_running_them(save, tmp_path):
    cycle = []
    cycle.append(cycle)
    content = {
        "metrics": [np.float64(0.9), np.eye(2), History([1, 2]), collections.deque([1]), {1, 2}, 2**80, cycle],
        "args": argparse.Namespace(output=pathlib.Path("runs"), device=torch.device("cpu"), dtype=torch.half),
        "config": Config({Phase.TRAIN: collections.defaultdict(list, a=[len])}),
        "criterion": torch.nn.CrossEntropyLoss(torch.ones(2)),
        "callback": FileCreator(tmp_path / "created"),
        "random_state": torch.get_rng_state(),
        "model_ema": None,
        "net": Config({f"module.{ANCHOR}": torch.ones(2)}),
    }
    np.testing.assert_equal(read_checkpoint(str(save(content))).tensors, {ANCHOR: np.ones(2)})
    assert not (tmp_path / "created").exists()


def test_read_checkpoint_takes_ema_unless_key_is_given(save):
    path = save({"state_dict": {ANCHOR: torch.zeros(1)}, "state_dict_ema": {ANCHOR: torch.ones(1)}}, "12:00.pth.tar")
    assert read_checkpoint(str(path)).tensors == {ANCHOR: 1}
    assert read_checkpoint(f"{path}:state_dict").tensors == {ANCHOR: 0}


def test_read_checkpoint_reads_directory_of_transformers_trainer(save, tmp_path):
    save({ANCHOR: torch.ones(1)}, "pytorch_model.bin")
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5]}')
    checkpoint = read_checkpoint(str(tmp_path))
    assert (checkpoint.tensors, checkpoint.mean) == ({ANCHOR: 1}, (0.5, 0.5, 0.5))


def test_read_tensor_file_rejects_pickled_model(save):
    with pytest.raises(UserError, match=r"save `model.state_dict\(\)`"):
        read_tensor_file(save({"model": torch.nn.Linear(1, 1)}))


def test_read_tensor_file_rejects_truncated_file(save):
    path = save({"a": torch.ones(300)})
    content = path.read_bytes()
    for length in range(0, len(content), 37):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match="is damaged"):
            read_tensor_file(path)
