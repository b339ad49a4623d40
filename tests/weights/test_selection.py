import logging

import pytest

from swin_flax.core.errors import UserError
from swin_flax.weights.selection import select_backbone_tensors

NAMES = ("patch_embed.proj.weight", "norm.weight")


def add_prefixes(*prefixes):
    return [prefix + name for prefix in prefixes for name in NAMES]


@pytest.mark.parametrize(
    ("prefixes", "expected"),
    [
        ([""], ""),
        (["state_dict.model._orig_mod.module.backbone."], "state_dict.model._orig_mod.module.backbone."),
        (["model.", "state_dict."], "state_dict."),
        (["best_model.", "model."], "model."),
        (["state_dict.", "model_ema.", "state_dict_ema.module."], "state_dict_ema.module."),
        (["model.", "model_ema."], "model_ema."),
        (["state_dict.model.", "state_dict.ema_model."], "state_dict.ema_model."),
        (["ema.online_model.", "ema.ema_model."], "ema.ema_model."),
        (["model.", "schema."], "model."),
        (["", "teacher."], ""),
    ],
)
def test_select_backbone_tensors_prefers_ema_then_timm_keys(prefixes, expected, caplog):
    selected = select_backbone_tensors(add_prefixes(*prefixes), "last.pth")
    assert selected == {name: expected + name for name in NAMES}
    assert (f"weights under {expected[:-1]!r} in last.pth" in caplog.text) == (len(prefixes) > 1)
    assert ("Using the EMA" in caplog.text) == ("ema" in expected)


def test_select_backbone_tensors_needs_key_for_equal_candidates():
    names = add_prefixes("model.eyes.", "model.eyes_left._orig_mod.")
    with pytest.raises(UserError, match=r"'model\.eyes', 'model\.eyes_left'\. Choose one, as in a\.pt:model\.eyes$"):
        select_backbone_tensors(names, "a.pt")
    assert list(select_backbone_tensors(names, "a.pt", "model.eyes").values()) == names[:2]
    assert list(select_backbone_tensors(names, "a.pt", "model.eyes_left._orig_mod").values()) == names[2:]
    with pytest.raises(UserError, match="no backbone under 'mouth'"):
        select_backbone_tensors(names, "a.pt", "mouth")


def test_select_backbone_tensors_takes_adjacent_head_only_without_other_layers(caplog):
    caplog.set_level(logging.INFO, "swin_flax")
    names = [*add_prefixes("model.backbone."), "model.fc.weight", "optimizer.state.0.exp_avg"]
    assert select_backbone_tensors(names, "a.pt").keys() == {*NAMES, "fc.weight"}
    assert select_backbone_tensors([*names, "model.neck.weight"], "a.pt").keys() == set(NAMES)
    assert "ignoring model.fc, model.neck" in caplog.text
