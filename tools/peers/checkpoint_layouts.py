"""Saves seeded models as training scripts do, each with the logits and features that its own library computes.

Run it in the peers' environment: `python -m tools.peers.checkpoint_layouts DIRECTORY`.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
import transformers

from tools.peers.parity_cases import Case, make_images
from tools.peers.timm_reference import seed_tensors

SWIN = "swin_tiny_patch4_window7_224"
# The file's name and content, the model that it should equal, and the arguments of `create_backbone`.
Layout = tuple[str, Any, torch.nn.Module, dict[str, Any]]


def create_swin(**options: Any) -> torch.nn.Module:
    return seed_tensors(timm.create_model(SWIN, num_classes=2, **options))


def generate_wrapped_layouts() -> Iterator[Layout]:
    model = create_swin()
    state, other_state = model.state_dict(), timm.create_model(SWIN, num_classes=2).state_dict()
    contents = {
        "control.pth": state,
        "model_state_dict.pth": {"epoch": 3, "model_state_dict": state},
        "numpy_metric.pth": {"model": state, "accuracy": np.float64(0.9)},
        "namespace.pth": {"state_dict": state, "args": argparse.Namespace(learning_rate=0.1)},
        "model_best.pth.tar": {"state_dict": state},
        "lightning.ckpt": {"state_dict": model.state_dict(prefix="model.")},
        "compiled.pth": model.state_dict(prefix="_orig_mod."),
        "backbone_prefix.pth": model.state_dict(prefix="backbone."),
        "ema.pth.tar": {"state_dict": other_state, "state_dict_ema": model.state_dict(prefix="module.")},
    }
    yield from ((name, content, model, {"name": "swin_tiny"}) for name, content in contents.items())


def generate_resized_layouts() -> Iterator[Layout]:
    """Each checkpoint at its own sizes, and as timm loads it into the default model."""
    for name, size, window_size in (("size_112", 112, None), ("window_12", 384, 12)):
        model = create_swin(img_size=size, window_size=window_size or 7)
        state, resized = model.state_dict(), create_swin()
        yield f"{name}.pth", state, model, {"name": "swin_tiny", "image_size": size, "window_size": window_size}
        resized.load_state_dict(timm.models.swin_transformer.checkpoint_filter_fn(state, resized))
        yield f"{name}_resized.pth", state, resized, {"name": "swin_tiny"}
    model = seed_tensors(timm.create_model("vit_tiny_patch16_224", num_classes=2, img_size=112))
    yield "vit_112.pth", model.state_dict(), model, {"name": "vit_tiny", "image_size": 112}


def generate_library_layouts() -> Iterator[Layout]:
    vit = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "layer_norm_eps": 1e-6}
    for file_name, name, model in (
        ("torchvision.pth", "swin_tiny", torchvision.models.swin_t(num_classes=2)),
        (
            "torchvision_vit.pth",
            "deit_tiny",
            torchvision.models.VisionTransformer(224, 16, 12, 3, 192, 768, num_classes=2),
        ),
        ("torchvision_mobilenet.pth", "mobilenetv2", torchvision.models.mobilenet_v2(num_classes=2)),
        ("torchvision_resnet.pth", "resnet50", torchvision.models.resnet50(num_classes=2)),
        ("transformers_5.pth", "swin_tiny", transformers.SwinForImageClassification(transformers.SwinConfig())),
        ("transformers_5_vit.pth", "vit_tiny", transformers.ViTForImageClassification(transformers.ViTConfig(**vit))),
    ):
        yield file_name, seed_tensors(model).state_dict(), model, {"name": name}


@torch.no_grad()
def compute_outputs(model: torch.nn.Module, side: int) -> dict[str, Any]:
    features = []
    head = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        output = model.eval()(torch.from_numpy(make_images(Case("", (side, side)))).permute(0, 3, 1, 2))
    return {"features": features[0].tolist(), "logits": getattr(output, "logits", output).tolist()}


def main(directory: Path) -> None:
    for generate in (generate_wrapped_layouts, generate_resized_layouts, generate_library_layouts):
        for file_name, content, model, options in generate():
            torch.save(content, directory / file_name)
            outputs = compute_outputs(model, options.get("image_size", 224))
            (directory / f"{file_name}.json").write_text(json.dumps({"options": options, **outputs}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
