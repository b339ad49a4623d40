import numpy as np
import PIL.Image
import pytest
from flax import nnx

from swin_flax.core.conditions import Condition
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.prepare import prepare_dataset
from swin_flax.weights.bundle import save_bundle
from swin_flax.weights.metadata import ModelInfo
from swin_flax.weights.tensors import get_state_dict
from tests.media_files import make_noise_image, write_video


@pytest.fixture(scope="session")
def glasses_model(tmp_path_factory):
    """An untrained ordinal model of the classes 1 to 4, whose output depends on the pixels and on glasses."""
    condition = Condition("glasses", ("no", "yes", "unknown"))
    architecture = Architecture("swin_test", {"eye": (16, 16)}, 4, conditioning="film", condition=condition)
    tensors, rng = get_state_dict(Classifier(architecture, rngs=nnx.Rngs(0))), np.random.default_rng(0)
    for name in (name for name in tensors if name.startswith(("film", "head"))):
        tensors[name] = tensors[name] + rng.normal(0, 0.3, tensors[name].shape).astype(np.float32)
    directory = tmp_path_factory.mktemp("glasses_model")
    save_bundle(directory, ModelInfo(architecture, ("1", "2", "3", "4"), None, class_values=(1, 2, 3, 4)), tensors)
    return directory


@pytest.fixture(scope="session")
def glasses_shards(tmp_path_factory):
    """Eye crops of the classes 2 to 4, not prepared as ordinal: 48 images, and a video at 4 frames per second."""
    directory = tmp_path_factory.mktemp("glasses_shards")
    lines = ["path,label,subject,split,Glasses,embedding", "drive.mp4,4,s9,validation,tinted,"]
    write_video(directory / "drive.mp4", [make_noise_image(seed) for seed in range(3)], rate=4)
    for index in range(48):
        PIL.Image.fromarray(make_noise_image(index + 3)).save(directory / f"{index}.png")
        split = "test" if index < 40 else "train"
        lines.append(f"{index}.png,{2 + index % 3},s{index // 8},{split},{('No', 'yes')[index % 2]},mine")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return prepare_dataset("manifest", directory / "manifest.csv", output=directory / "shards", cropped="eye", every=1)
