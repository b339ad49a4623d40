"""The configurations that a sweep trains: rows, grids, and the steps of paper 1's Algorithm 1."""

import dataclasses
import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from swin_flax.config.experiments import Overrides
from swin_flax.config.settings import defaults, flatten_config, parse_setting, resolve_config
from swin_flax.core.errors import UserError

MAX_CANDIDATES = 10_000
SearchSpace = Mapping[str, Sequence[Any]]

# A stored format: run directories are named by a hash of these settings, so this list never changes.
_IDENTITY_KEYS = """
    seed compute.accumulate compute.dtype
    data.augmentation data.batch_size data.dir data.grey data.hide_gender data.normalisation data.shuffle_gender
    data.synthetic loss.class_weights loss.label_smoothing loss.teacher loss.teacher_share loss.temperature
    model.backbone model.conditioning model.drop_path model.dropout model.freeze model.fusion model.head
    model.head_activation model.hidden model.image_size model.init_from model.pretrained model.shared_encoder
    model.sizes.eye model.sizes.eyes model.sizes.face model.sizes.face_margin model.sizes.left_eye model.sizes.mouth
    model.sizes.right_eye model.streams optimizer.average optimizer.clip_norm optimizer.ema_decay
    optimizer.head_learning_rate optimizer.learning_rate optimizer.momentum optimizer.name optimizer.plateau_factor
    optimizer.plateau_patience optimizer.schedule optimizer.swa_start_epoch optimizer.warmup_epochs
    optimizer.weight_decay train.epochs train.patience train.steps_per_epoch
""".split()  # noqa: SIM905
_DEFAULT_SETTINGS = flatten_config(defaults())


def _affects_identity(key: str) -> bool:
    """Returns False for a setting that changes only how a run is executed or logged."""
    if key.startswith("compute."):
        return key in ("compute.dtype", "compute.cpu_bfloat16", "compute.accumulate")
    return key not in ("data.workers", "train.log_steps", "train.checkpoint_minutes", "train.report")


def serialize_identity(config: ConfigDict) -> str:
    """Returns a string that is equal for configs that train the same model in the same way.

    A setting outside `_IDENTITY_KEYS` counts only if it differs from its default, so adding one renames no stored run.
    """
    settings = flatten_config(config)
    changed_keys = [
        key for key, value in settings.items() if value != _DEFAULT_SETTINGS[key] and _affects_identity(key)
    ]
    identity = {key: settings[key] for key in (*_IDENTITY_KEYS, *changed_keys)}
    if config.model.head == "linear":
        del identity["model.hidden"]
    if config.model.conditioning == "none":
        identity.pop("model.condition_on", None)
    if len(config.model.streams) == 1 and config.model.fusion == "concat":
        identity["model.fusion"] = "sum"
    return json.dumps(identity, sort_keys=True)


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One row of the results table. It is trained once for each seed and fold."""

    base_settings: Overrides
    varied_settings: Overrides = dataclasses.field(default_factory=dict)
    row_name: str = ""

    @property
    def label(self) -> str:
        settings = self.varied_settings
        parts = (f"{key.partition('.')[2] or key}={_format_value(value)}" for key, value in settings.items())
        return " ".join(filter(None, [self.row_name, *parts])) or "base"

    @property
    def identity(self) -> str:
        return serialize_identity(self.build_config())

    def build_config(self, *overrides: Overrides) -> ConfigDict:
        return resolve_config(self.base_settings, self.varied_settings, *overrides)

    def vary_settings(self, settings: Overrides) -> "Candidate":
        return dataclasses.replace(self, varied_settings={**self.varied_settings, **settings})


def parse_search_space(space: SearchSpace) -> dict[str, list[Any]]:
    parsed = {key: [parse_setting(key, value) for value in values] for key, values in space.items()}
    for key, values in parsed.items():
        if len(values) > 1 and not _affects_identity(key):
            raise UserError(
                f"{key} changes only how a run is executed, so all its values would share one run. "
                f"Use a separate --workdir for each value of --config.{key}."
            )
    return parsed


def expand_grid(candidates: Sequence[Candidate], space: SearchSpace) -> list[Candidate]:
    count = len(candidates) * math.prod(map(len, space.values()))
    if count > MAX_CANDIDATES:
        raise UserError(f"--grid gives {count:,} configurations, and the limit is {MAX_CANDIDATES:,}. Make it smaller.")
    points = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
    return [candidate.vary_settings(point) for candidate in candidates for point in points]


def sample_candidate_pairs(bases: Sequence[Candidate], space: SearchSpace, count: int, seed: int) -> list[Candidate]:
    """Samples up to `count` distinct configurations for each base. Returns each without and with conditioning."""
    pairs = []
    for base in bases:
        rng, samples = random.Random(seed), dict[str, Candidate]()
        for _ in range(50 * count):
            candidate = base.vary_settings({key: rng.choice(values) for key, values in space.items()})
            if len(samples) < count and _is_valid(candidate):
                samples.setdefault(candidate.identity, candidate)
        if not samples:
            raise UserError("No sample from SEARCH is a valid config. Check its values against each other.")
        conditioning = base.build_config().model.conditioning
        values = ("none", "film" if conditioning == "none" else conditioning)
        pairs += expand_grid(list(samples.values()), {"model.conditioning": values})
    return pairs


def generate_neighbors(candidate: Candidate, key: str, values: Sequence[Any]) -> Iterator[Candidate]:
    """Yields the valid configurations whose `key` is adjacent to the candidate's in `values`."""
    index = values.index(candidate.varied_settings[key])
    for value in values[max(0, index - 1) : index + 2]:
        neighbor = candidate.vary_settings({key: value})
        if _is_valid(neighbor) and neighbor.identity != candidate.identity:
            yield neighbor


def _is_valid(candidate: Candidate) -> bool:
    try:
        candidate.build_config()
    except UserError:
        return False
    return True


def _format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return ("+" if isinstance(value[0], str) else "x").join(map(str, value))
    return str(value)
