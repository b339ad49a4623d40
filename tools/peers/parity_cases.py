"""The inputs of the parity checks. Both timm's environment and ours import this, so it needs only NumPy."""

import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

REFERENCE_FILE = Path(__file__).parents[2] / "tests" / "models" / "timm_reference.npz"
BATCH_SIZE = 2
DIGEST_BIN_COUNT = 4
DROP_PATH_RATE = 0.3
# In place of random draws, an example keeps a branch if the probability to keep it exceeds its threshold.
KEEP_THRESHOLDS = (0.0, 0.85)


class Case(NamedTuple):
    backbone: str
    size: tuple[int, int]
    source: str = ""  # A hub name, or nothing for seeded weights.
    # Or "gradients", "training" for BatchNorm on the batch's statistics, "logits", "features_only" or "drop_path".
    mode: str = "features"
    window_size: int | None = None

    def __str__(self) -> str:
        weights = self.source.partition("/")[0] or "seeded"
        window = f"-window{self.window_size}" if self.window_size else ""
        return f"{self.backbone}-{self.size[0]}x{self.size[1]}-{weights}-{self.mode}{window}"

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that timm's `create_model` and our `create_backbone` share."""
        options: dict[str, dict[str, Any]] = {
            "logits": {"num_classes": 1000},
            "features_only": {"features_only": True},
            "drop_path": {"drop_path_rate": DROP_PATH_RATE},
        }
        return options.get(self.mode, {}) | ({"window_size": self.window_size} if self.window_size else {})


SWIN = "timm/swin_tiny_patch4_window7_224.ms_in1k"
# 38x150 drops pixels, merges odd grids, and shifts along one axis only.
SWIN_SIZES = ((64, 64), (96, 96), (128, 128), (160, 160), (224, 224), (256, 256), (96, 224), (38, 150))
GRADIENT_SIZES = ((38, 150), (64, 64), (128, 128), (224, 224))
CASES = (
    *(Case("swin_tiny", size, source) for size in SWIN_SIZES for source in ("", SWIN)),
    *(Case("swin_tiny", size, source, "gradients") for size in GRADIENT_SIZES for source in ("", SWIN)),
    *(Case(name, (64, 96)) for name in ("swin_small", "swin_base", "swin_large")),
    *(Case(name, (384, 384)) for name in ("swin_base_384", "swin_large_384")),
    Case("swin_tiny", (384, 384), SWIN, window_size=12),
    Case("swin_tiny", (96, 224), SWIN, window_size=4),
    Case("swin_tiny", (38, 150), "", "features_only", window_size=5),
    Case("swin_tiny", (224, 224), SWIN, "features_only"),
    Case("swin_tiny", (32, 32), "", "drop_path"),
    Case("swin_tiny", (224, 224), SWIN, "logits"),
    Case("resnet50", (66, 97), "timm/resnet50.a1_in1k", "logits"),
    *(Case(name, (48, 80), "", "logits") for name in ("vit_tiny", "resnetv2_50", "densenet169", "mobilenetv2")),
    *(Case(name, (107, 140), "", "logits") for name in ("inception_v3", "inception_resnet_v2")),
    *(Case(name, (48, 80)) for name in ("vit_tiny", "vit_small", "vit_base")),
    *(Case(f"deit_{size}{suffix}", (48, 80)) for size in ("tiny", "small", "base") for suffix in ("", "_distilled")),
    *(Case(name, (66, 97)) for name in ("resnet50", "resnetv2_50", "vgg19", "densenet169", "mobilenetv2")),
    *(Case(name, (107, 140)) for name in ("inception_v3", "inception_resnet_v2")),
    Case("vit_tiny", (48, 80), "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    Case("vit_tiny", (224, 224), "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    Case("vit_tiny", (48, 80), "", "gradients"),
    Case("vit_base", (224, 224), "google/vit-base-patch16-224"),
    Case("deit_tiny", (48, 80), "timm/deit_tiny_patch16_224.fb_in1k"),
    Case("resnet50", (66, 97), "timm/resnet50.a1_in1k"),
    Case("mobilenetv2", (66, 97), "timm/mobilenetv2_100.ra_in1k"),
    Case("mobilenetv2", (66, 97), "", "training"),
    Case("inception_v3", (107, 140), "timm/inception_v3.tv_in1k"),
)


def make_noise(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Uniform, with mean 0 and standard deviation 1, and seeded by `name`."""
    uniform = np.random.default_rng(zlib.crc32(name.encode())).random(shape, dtype=np.float32)
    return (uniform - 0.5) * math.sqrt(12)


def make_images(case: Case) -> np.ndarray:
    return make_noise("images", (BATCH_SIZE, *case.size, 3))


def make_seeded_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A value for one of timm's tensors. None is left at 0 or 1, where swapped tensors would be undetectable."""
    values = make_noise(name, shape)
    if name.endswith("weight") and len(shape) > 1:
        return values * math.sqrt(len(shape) / 2 / math.prod(shape[1:]))
    if name.endswith((".weight", ".running_var")):
        return 1 + 0.2 * values
    return values * (1.0 if name.endswith("bias_table") else 0.2)


def compute_digest(tensors: dict[str, np.ndarray]) -> np.ndarray:
    """A row per tensor: its norm, then a few random projections. An error in any element moves one of them."""
    rows = []
    for name in sorted(tensors):
        values = np.ravel(tensors[name])
        parts = np.array_split(values * make_noise(f"digest {name}", values.shape), DIGEST_BIN_COUNT)
        rows.append([np.linalg.norm(values.astype(np.float64)), *(part.sum(dtype=np.float64) for part in parts)])
    return np.array(rows, np.float32)
