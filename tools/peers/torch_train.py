"""Fine-tunes timm's Swin-T on directories of eye images, by the recipe of a config. Prints the result as JSON.

The directory holds train/ and validation/, each with 0/ and 1/ of files named SUBJECT_NUMBER.png.
"""

import argparse
import collections
import json
import math
import time
from pathlib import Path
from typing import Any

import timm
import torch
from torch.optim import swa_utils
from torchvision import datasets
from torchvision.transforms import InterpolationMode, v2

Config = dict[str, Any]  # With dotted keys.


def standardize_image(image: torch.Tensor) -> torch.Tensor:
    return (image - image.mean()) / (image.std() + 1 / 255)


def build_transform(config: Config, training: bool) -> v2.Compose:
    steps = [v2.Grayscale(), v2.Resize(config["model.image_size"])]
    strength = config["strength"]
    if training:
        shift, scale = (strength["shift"],) * 2, (1 - strength["scale"], 1 + strength["scale"])
        affine = v2.RandomAffine(strength["degrees"], shift, scale, interpolation=InterpolationMode.BILINEAR)
        steps += [v2.RandomHorizontalFlip(), affine, v2.ColorJitter(strength["jitter"], strength["jitter"])]
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    if training and strength["degradation_probability"]:
        degradations = v2.GaussianBlur(5, (0.3, 1.5)), v2.GaussianNoise(sigma=4 / 255), v2.RandomErasing(1, (0.01, 0.1))
        steps += [v2.RandomApply([degradation], strength["degradation_probability"]) for degradation in degradations]
    normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    return v2.Compose(
        [*steps, v2.RGB(), standardize_image if config["data.normalisation"] == "per_crop" else normalize]
    )


def create_training_loader(directory: Path, config: Config, steps: int) -> torch.utils.data.DataLoader:
    images = datasets.ImageFolder(directory / "train", build_transform(config, training=True))
    groups = [(Path(path).name.partition("_")[0], label) for path, label in images.samples]
    sizes, max_count = collections.Counter(groups), config["data.most_per_subject"] or math.inf
    weights = [min(1, max_count / sizes[group]) for group in groups]
    sampler = torch.utils.data.WeightedRandomSampler(weights, steps * config["data.batch_size"])
    return torch.utils.data.DataLoader(images, config["data.batch_size"], sampler=sampler)


@torch.inference_mode()
def compute_accuracy(model: torch.nn.Module, images: datasets.ImageFolder, target: float) -> float | None:
    """Returns None as soon as `target` is unreachable, which saves minutes at 224 px."""
    model.eval()
    error_count = 0
    for pixels, labels in torch.utils.data.DataLoader(images, 32, shuffle=True):
        error_count += int((model(pixels).argmax(1) != labels).sum())
        if 1 - error_count / len(images) < target:
            return None
    return 1 - error_count / len(images)


def compute_rate_scale(step: int, config: Config) -> float:
    steps_per_epoch = config["train.steps_per_epoch"]
    total, warmup = steps_per_epoch * config["train.epochs"], round(steps_per_epoch * config["optimizer.warmup_epochs"])
    if step < warmup:
        return (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    return cosine if config["optimizer.schedule"] == "cosine" else 1


def train_model(directory: Path, config: Config, target: float, timeout: float) -> dict[str, Any]:
    """Evaluates after each epoch, and stops at the accuracy `target` or after `timeout` seconds of training."""
    options = {"drop_rate": config["model.dropout"], "drop_path_rate": config["model.drop_path"]}
    name, size = "swin_tiny_patch4_window7_224.ms_in1k", tuple(config["model.image_size"])
    model = timm.create_model(name, pretrained=True, img_size=size, num_classes=2, **options)
    rate, head_rate = config["optimizer.learning_rate"], config["optimizer.head_learning_rate"]
    groups = [
        {"params": [value for key, value in model.named_parameters() if not key.startswith("head.")]},
        {"params": model.head.parameters(), "lr": rate if head_rate == "same" else head_rate},
    ]
    optimizer = torch.optim.AdamW(groups, rate, weight_decay=config["optimizer.weight_decay"], fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: compute_rate_scale(step, config))
    average = swa_utils.AveragedModel(model) if config["optimizer.average"] == "ema" else None
    validation = datasets.ImageFolder(directory / "validation", build_transform(config, training=False))
    autocast = torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported())
    batches = create_training_loader(directory, config, config["train.steps_per_epoch"] * config["train.epochs"])
    start, evaluation_seconds, accuracy = time.perf_counter(), 0.0, None
    for step, (pixels, labels) in enumerate(batches, 1):
        with autocast:
            logits = model.train()(pixels)
        torch.nn.functional.cross_entropy(
            logits.float(), labels, label_smoothing=config["loss.label_smoothing"]
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["optimizer.clip_norm"], foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if average:
            average.multi_avg_fn = swa_utils.get_ema_multi_avg_fn(
                min(config["optimizer.ema_decay"], step / (step + 10))
            )
            average.update_parameters(model)
        if step % config["train.steps_per_epoch"] == 0:
            evaluation_start = time.perf_counter()
            with autocast:
                accuracy = compute_accuracy(average or model, validation, target)
            evaluation_seconds += time.perf_counter() - evaluation_start
            if (target and accuracy) or time.perf_counter() - start - evaluation_seconds > timeout:
                break
    torch.save((average or model).state_dict(), directory / "peer.pt")
    return {"steps": step, "accuracy": accuracy, "scoring_s": evaluation_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("configs", nargs="+", type=json.loads, help="trained one after the other")
    parser.add_argument("--target", type=float, default=0)
    parser.add_argument("--timeout", type=float, default=math.inf)
    args = parser.parse_args()
    timm.layers.set_fused_attn(True, experimental=True)
    for config in args.configs:
        torch.manual_seed(config["seed"])
        print(json.dumps(train_model(args.directory, config, args.target, args.timeout)))


if __name__ == "__main__":
    main()
