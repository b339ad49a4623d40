"""What a timm user would write to predict, explain or export: `VERB WORKLOAD WEIGHTS IMAGE_DIRECTORY OUTPUT`.

Each prints the positive class's probability for the images, in the order of their names.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import timm
import torch

from tools.peers.timm_models import Classifier, load_classifier
from tools.peers.workload import Workload

BATCH_SIZE = 16
NO_GENDER = torch.zeros(1, dtype=torch.int64)


def read_image(file: Path, size: tuple[int, int]) -> np.ndarray:
    image = np.asarray(cv2.imread(str(file), cv2.IMREAD_COLOR_RGB))
    is_downscaling = size[0] * size[1] < image.shape[0] * image.shape[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR)


def predict_images(model: Classifier, files: list[Path], size: tuple[int, int], _output: Path) -> Iterator[float]:
    for start in range(0, len(files), BATCH_SIZE):
        images = torch.from_numpy(np.stack([read_image(file, size) for file in files[start : start + BATCH_SIZE]]))
        with torch.inference_mode():
            yield from model({"face": images}, NO_GENDER).softmax(1)[:, 1].tolist()


def explain_images(model: Classifier, files: list[Path], size: tuple[int, int], output: Path) -> Iterator[float]:
    """Grad-CAM on the last grid. Only the head is differentiated."""
    output.mkdir()
    grids = []

    def save_activations(_module: object, _inputs: object, grid: torch.Tensor) -> None:
        grids.append(grid.requires_grad_())

    model.requires_grad_(False).encoders["face"].norm.register_forward_hook(save_activations)
    for file in files:
        image = read_image(file, size)
        logits, grid = model({"face": torch.from_numpy(image)[None]}, NO_GENDER)[0], grids.pop()
        (gradient,) = torch.autograd.grad(logits.max(), grid)
        heat_map = (gradient.mean((1, 2), keepdim=True) * grid).sum(-1)[0].relu().numpy(force=True)
        resized = cv2.resize(image[..., ::-1], (224, 224))
        levels = cv2.resize(255 * heat_map / (heat_map.max() + 1e-12), (224, 224)).astype(np.uint8)
        overlay = cv2.addWeighted(resized, 0.5, cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), 0.5, 0)
        cv2.imwrite(str(output / f"{file.stem}.png"), np.concatenate([resized, overlay]))
        yield logits.softmax(0)[1].item()


def export_model(model: Classifier, files: list[Path], size: tuple[int, int], output: Path) -> Iterator[float]:
    """Uses PyTorch's TorchScript exporter, which is the faster one. The probabilities come from the exported file."""
    import onnxruntime

    images = np.stack([read_image(file, size) for file in files])
    inputs = {"face": torch.from_numpy(images)}, NO_GENDER
    torch.onnx.export(model, inputs, output, input_names=["face"], dynamic_axes={"face": [0]}, dynamo=False)
    (logits,) = onnxruntime.InferenceSession(output).run(None, {"face": images})
    yield from torch.from_numpy(logits).softmax(1)[:, 1].tolist()


def main(verb: str, workload_json: str, weights: str, directory: str, output: str) -> None:
    workload = Workload.from_json(workload_json)
    timm.layers.set_fused_attn(True, experimental=True)
    command = {"predict": predict_images, "explain": explain_images, "export": export_model}[verb]
    print(*command(load_classifier(workload, weights), sorted(Path(directory).iterdir()), workload.size, Path(output)))


if __name__ == "__main__":
    main(*sys.argv[1:])
