"""Finds the backbone among the tensors of a training checkpoint, whatever keys and prefixes wrap it."""

import logging
import re
from collections.abc import Collection

from swin_flax.core.errors import UserError
from swin_flax.weights.timm_names import HEAD_TENSORS

logger = logging.getLogger(__name__)

# One tensor that each family of backbones has exactly once. The text before it is a backbone's prefix.
_ANCHOR_TENSOR = re.compile(
    r"(.*\.|)(patch_embed\.proj|embeddings\.patch_embeddings\.projection|conv_proj|conv_stem|stem\.conv"
    r"|layer1\.0\.conv1|features\.(0|0\.0|conv0)|conv2d_1a\.conv|Conv2d_1a_3x3\.conv)\.weight"
)
# torch.compile, activation checkpointing and FSDP insert these at any depth.
_WRAPPER_ATTRIBUTES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# The order of `timm.models.load_state_dict`. The empty key is the top level.
_PREFERRED_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "")


def select_backbone_tensors(stored_names: Collection[str], source: str, key: str | None = None) -> dict[str, str]:
    """Maps the name of each tensor of one backbone, and of its head, to its name in the checkpoint.

    Args:
        stored_names: Of all tensors, with nested keys joined by dots.
        source: The checkpoint's path, for messages.
        key: The start of the backbone's prefix. By default EMA weights are preferred, as in timm.

    Raises:
        UserError: No backbone is under `key`, or the choice between several is ambiguous.
    """
    names = {_WRAPPER_ATTRIBUTES.sub("", name): name for name in stored_names}
    prefixes = sorted({match[1] for name in names if (match := _ANCHOR_TENSOR.fullmatch(name))})
    if not prefixes and key is None:
        return names  # Conversion lists the missing tensors.
    prefix = _choose_prefix(prefixes, source, key)
    nested = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    selected = {
        name.removeprefix(prefix): stored
        for name, stored in names.items()
        if name.startswith(prefix) and not name.startswith(nested)
    }
    parent = re.sub(r"[^.]*\.$", "", prefix)
    siblings = {
        name.removeprefix(parent): stored
        for name, stored in names.items()
        if name.startswith(parent) and not name.startswith((prefix, *prefixes))
    }
    # A head beside the backbone reads its features only if no other layer can lie between them.
    if all(map(HEAD_TENSORS.match, siblings)) and not any(map(HEAD_TENSORS.match, selected)):
        return selected | siblings
    if siblings:
        ignored = ", ".join(sorted({parent + name.partition(".")[0] for name in siblings}))
        logger.info("Reading %r from %s, and ignoring %.200s.", prefix[:-1], source, ignored)
    return selected


def _choose_prefix(prefixes: list[str], source: str, key: str | None) -> str:
    candidates = prefixes
    if key is not None:
        start = _WRAPPER_ATTRIBUTES.sub("", f"{key.removesuffix('.')}.").removeprefix(".")
        candidates = [start] if start in prefixes else [prefix for prefix in prefixes if prefix.startswith(start)]
    if not candidates:
        raise UserError(f"{source} has no backbone under {key!r}. It has these: {_format_keys(prefixes) or 'none'}.")
    best_rank = min(map(_rank_prefix, candidates))
    chosen, *tied = [prefix for prefix in candidates if _rank_prefix(prefix) == best_rank]
    if tied:
        raise UserError(
            f"{source} holds several backbones: {_format_keys([chosen, *tied])}. Choose one, as in "
            f"{source}:{chosen[:-1]}"
        )
    if others := [prefix for prefix in candidates if prefix != chosen]:
        logger.warning(
            "Using the %s under %r in %s, and not those under %s. To use those, give %s:%s",
            *("EMA weights" if best_rank[0] else "weights", chosen[:-1], source),
            *(_format_keys(others), source, others[0][:-1]),
        )
    return chosen


def _rank_prefix(prefix: str) -> tuple[int, int]:
    """The lowest rank wins. Counting "ema" puts `ema.ema_model.` before `ema.online_model.`."""
    top_key = prefix.partition(".")[0]
    order = _PREFERRED_KEYS.index(top_key) if top_key in _PREFERRED_KEYS else len(_PREFERRED_KEYS)
    return -re.split(r"[._]", prefix.lower()).count("ema"), order


def _format_keys(prefixes: list[str]) -> str:
    return ", ".join(repr(prefix[:-1]) for prefix in prefixes)
