"""Regenerates the outputs that the parity tests compare with.

Run it in the peers' environment: `python -m tools.peers.timm_reference`. With `--missing`, it computes only the
cases that are not stored yet.
"""

import argparse
import json
from typing import Any
from unittest import mock

import numpy as np
import timm
import torch

from swin_flax.weights.timm_names import TIMM_MAPPINGS
from tools.peers.parity_cases import (
    CASES,
    KEEP_THRESHOLDS,
    REFERENCE_FILE,
    Case,
    compute_digest,
    make_images,
    make_noise,
    make_seeded_tensor,
)


def create_model(case: Case) -> torch.nn.Module:
    size = {"img_size": case.size} if case.backbone.startswith(("swin", "vit", "deit")) else {}
    name = case.source.removeprefix("timm/") or TIMM_MAPPINGS[case.backbone].architecture
    model = timm.create_model(name, pretrained=bool(case.source), **{"num_classes": 0} | size | case.options)
    if case.backbone == "vgg19":
        model.pre_logits = torch.nn.Identity()
    return (model if case.source else seed_tensors(model)).train(case.mode in ("training", "drop_path"))


def seed_tensors(model: torch.nn.Module) -> torch.nn.Module:
    for key, tensor in get_float_tensors(model).items():
        tensor.copy_(torch.from_numpy(make_seeded_tensor(key, tuple(tensor.shape))))
    return model


def draw_fixed_mask(mask: torch.Tensor, keep_probability: float) -> torch.Tensor:
    return mask.copy_((torch.tensor(KEEP_THRESHOLDS) < keep_probability).view_as(mask))


def get_float_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {key: tensor for key, tensor in model.state_dict().items() if tensor.is_floating_point()}


def compute_outputs(case: Case) -> dict[str, np.ndarray]:
    pixels = torch.from_numpy(make_images(case)).permute(0, 3, 1, 2)
    if case.source and not case.source.startswith("timm/"):
        import transformers

        tokens = transformers.AutoModel.from_pretrained(case.source)(pixels).last_hidden_state
        return {"features": tokens[:, 0].numpy(force=True)}
    model = create_model(case)
    with (
        mock.patch.object(torch.Tensor, "bernoulli_", draw_fixed_mask),
        torch.set_grad_enabled(case.mode == "gradients"),
    ):
        features = model(pixels)
    if case.mode == "features_only":
        result: dict[str, Any] = {
            "digest": compute_digest({str(index): x.numpy() for index, x in enumerate(features)}),
            "feature_shapes": np.array([x.shape for x in features]),
            "feature_info": np.array([model.feature_info.channels(), model.feature_info.reduction()]),
        }
    else:
        result = {"features": features.numpy(force=True)}
    if not case.source:
        result["shapes"] = np.bytes_(
            json.dumps({key: list(tensor.shape) for key, tensor in get_float_tensors(model).items()})
        )
        result["parameters"] = np.int64(sum(parameter.numel() for parameter in model.parameters()))
    if case.mode == "gradients":
        (features * torch.from_numpy(make_noise("loss", tuple(features.shape)))).sum().backward()
        result["digest"] = compute_digest({key: parameter.grad.numpy() for key, parameter in model.named_parameters()})
    if case.mode == "training":
        result["digest"] = compute_digest(
            {key: value.numpy() for key, value in get_float_tensors(model).items() if "running" in key}
        )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--missing", action="store_true")
    arrays = dict(np.load(REFERENCE_FILE)) if parser.parse_args().missing else {}
    cases = [case for case in CASES if not any(key.startswith(f"{case}/") for key in arrays)]
    arrays |= {f"{case}/{name}": value for case in cases for name, value in compute_outputs(case).items()}
    np.savez_compressed(REFERENCE_FILE, allow_pickle=False, **arrays)
    print(f"Wrote {len(cases)} cases from timm {timm.__version__} and torch {torch.__version__}.")


if __name__ == "__main__":
    main()
