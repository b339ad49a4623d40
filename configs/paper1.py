"""Every row of paper 1's Tables 3 to 6. `paper1:table5_swin_3s_tuned_film` is one; `paper1:table3*` is a table."""

import itertools
from typing import Any

from ml_collections import ConfigDict

from swin_flax.config import extend

_BACKBONES = {"resnet50": "resnet50", "vit": "vit_base", "deit": "deit_base_distilled", "swin": "swin_tiny"}
_LAYOUTS = {"table3_{}_ss": ("face",), "table4_{}_ss": ("face_margin",), "table5_{}_2s": ("eyes", "mouth")}
_FREEZE = {"frozen": "all", "tuned": 0}

# Size, learning rate, gender, pretrained, frozen, streams, fusion, hidden width, dropout, augmentation.
_TABLE6 = {
    "s1": (224, 1e-4, False, True, False, 2, "concat", 0, 0.0, "light"),
    "s3": (224, 1e-4, False, True, False, 2, "attention", 384, 0.2, "heavy"),
    "s4": (224, 1e-4, False, False, False, 2, "concat", 0, 0.0, "light"),
    "s6": (224, 1e-4, False, True, False, 1, "sum", 0, 0.0, "light"),
    "s8": (224, 1e-4, False, True, False, 2, "sum", 512, 0.2, "light"),
    "s12": (224, 1e-5, False, True, False, 1, "sum", 0, 0.0, "light"),
    "s13": (256, 1e-4, False, True, False, 2, "concat", 0, 0.0, "light"),
    "s14": (256, 1e-4, False, True, False, 2, "sum", 384, 0.1, "light"),
    "s15": (224, 1e-4, False, True, True, 2, "concat", 256, 0.1, "light"),
    "s16": (224, 1e-5, False, True, False, 2, "sum", 256, 0.05, "light"),
    "s18": (224, 1e-4, True, True, False, 2, "sum", 512, 0.1, "light"),
    "s20": (224, 1e-4, True, True, False, 2, "concat", 256, 0.05, "light"),
    "s22": (256, 1e-4, True, True, False, 2, "concat", 0, 0.0, "light"),
    "s23": (224, 1e-5, True, False, False, 2, "concat", 0, 0.0, "light"),
    "s24": (224, 1e-4, True, True, False, 2, "sum", 512, 0.2, "light"),
    "s26": (224, 1e-4, True, True, False, 2, "concat", 256, 0.05, "light"),
    "s27": (224, 1e-4, True, True, False, 2, "concat", 384, 0.1, "light"),
    "s28": (224, 1e-5, True, True, False, 1, "sum", 0, 0.0, "light"),
    "s29": (256, 1e-4, True, True, False, 2, "concat", 0, 0.0, "light"),
    "s32": (224, 1e-5, True, True, False, 2, "sum", 256, 0.05, "light"),
    "s36": (224, 1e-5, True, False, False, 2, "sum", 0, 0.0, "heavy"),
    "s38": (224, 1e-5, True, True, False, 2, "attention", 384, 0.25, "light"),
    "s39": (224, 1e-5, True, True, False, 2, "sum", 256, 0.25, "light"),
    "s41": (96, 1e-4, True, True, False, 2, "sum", 0, 0.0, "light"),
    "s42": (96, 1e-3, True, True, False, 2, "sum", 0, 0.0, "light"),
    "s44": (96, 1e-5, True, False, False, 1, "sum", 0, 0.0, "light"),
    "s45": (96, 1e-5, False, True, False, 2, "attention", 384, 0.25, "light"),
    "s46": (96, 1e-5, False, True, False, 2, "sum", 256, 0.25, "light"),
    "s49": (96, 1e-3, False, True, False, 2, "sum", 0, 0.0, "light"),
    "s50": (96, 1e-5, False, False, False, 2, "sum", 0, 0.0, "light"),
    "s51": (96, 1e-5, False, False, False, 1, "sum", 0, 0.0, "light"),
    "s52": (128, 1e-5, True, True, False, 2, "sum", 0, 0.0, "light"),
    "s55": (128, 1e-5, True, False, False, 2, "sum", 0, 0.0, "light"),
    "s56": (128, 1e-5, True, False, False, 1, "sum", 0, 0.0, "light"),
    "s57": (160, 1e-5, True, True, False, 2, "sum", 0, 0.0, "light"),
    "s58": (160, 1e-4, True, True, False, 2, "sum", 0, 0.0, "light"),
    "s61": (160, 1e-5, True, False, False, 1, "sum", 0, 0.0, "light"),
    "s62": (160, 1e-5, True, False, False, 1, "sum", 0, 0.0, "light"),
    "s66": (224, 1e-5, True, True, False, 3, "sum", 224, 0.05, "light"),
}


def _build_ablation_row(run: str) -> dict[str, Any]:
    size, rate, gender, pretrained, frozen, streams, fusion, hidden, dropout, augmentation = _TABLE6[run]
    return {
        "model.image_size": size,
        "optimizer.learning_rate": rate,
        # The table's parameter counts fit a concatenated embedding, not FiLM.
        "model.conditioning": "concat" if gender else "none",
        "model.pretrained": pretrained,
        "model.freeze": "all" if frozen else 0,
        "model.streams": ("eyes", "mouth", "face")[:streams],
        "model.fusion": fusion,
        "model.dropout": dropout,
        "data.augmentation": augmentation,
    } | ({"model.head": "mlp", "model.hidden": hidden} if hidden else {"model.head": "linear"})


def _build_rows() -> dict[str, dict[str, Any]]:
    models: dict[str, dict[str, Any]] = {
        f"{layout.format(model)}_{tuning}": {
            "model.backbone": _BACKBONES[model],
            "model.streams": _LAYOUTS[layout],
            "model.freeze": _FREEZE[tuning],
        }
        for layout, model, tuning in itertools.product(_LAYOUTS, _BACKBONES, _FREEZE)
    }
    # Table 5's fine-tuned Swin rows are the ablation's best runs.
    models["table5_swin_2s_tuned"], models["table5_swin_3s_tuned"] = (
        _build_ablation_row("s32"),
        _build_ablation_row("s66"),
    )
    rows = {
        f"{name}_{conditioning}": models[name] | {"model.conditioning": conditioning}
        for name in models
        for conditioning in ("none", "film")
    }
    return rows | {f"table6_{run}": _build_ablation_row(run) for run in _TABLE6}


ROWS = _build_rows()


def get_config() -> ConfigDict:
    return extend("swt_dd_2s:method")
