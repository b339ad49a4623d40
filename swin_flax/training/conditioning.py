"""The attribute that a run's batches carry, and the shuffled control."""

import collections
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from input_pipeline.batches import get_example_key
from input_pipeline.shards import Shards
from swin_flax.core.conditions import (
    GENDER,
    MAX_CONDITION_VALUES,
    UNKNOWN,
    Condition,
    normalize_attribute_name,
    normalize_attribute_value,
)
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.weights.metadata import read_info


def resolve_condition(config: ConfigDict, shards: Shards) -> Condition:
    """Returns the condition of the model or, if only its teacher is conditioned, of the teacher.

    Raises:
        UserError: The training split lacks the attribute, or the teacher reads another one.
    """
    teacher = read_info(config.loss.teacher).architecture if config.loss.teacher else None
    teacher_condition = teacher.condition if teacher and teacher.conditioning != "none" else None
    if config.model.conditioning == "none":
        return teacher_condition or Condition()
    condition = _read_condition(config, shards)
    if teacher_condition not in (None, condition):
        expected, actual = (f"{c.attribute} ({', '.join(c.values)})" for c in (condition, teacher_condition) if c)
        raise UserError(f"loss.teacher is conditioned on {actual}, and the model on {expected}. They must be equal.")
    return condition


def _read_condition(config: ConfigDict, shards: Shards) -> Condition:
    attribute, directory = config.model.condition_on, shards.directory
    if attribute == GENDER:
        train = shards.summary["splits"]["train"]
        if not any(map(train["genders"].get, ("male", "female"))):
            raise UserError(
                f"model.conditioning={config.model.conditioning}, but {directory} gives no gender for training. "
                "Prepare it with --subjects (a CSV of subject and gender), or pass --config.model.conditioning=none."
            )
        if config.data.shuffle_gender and len(set(train["subject_genders"].values())) < 2:
            raise UserError(
                f"data.shuffle_gender needs training subjects of more than one gender, and {directory} lacks them."
            )
        return Condition()
    values = set[str]().union(*_list_subject_values(shards, attribute, "train").values())
    if not 2 <= len(values) <= MAX_CONDITION_VALUES:
        raise UserError(
            f"model.condition_on={attribute} needs from 2 to {MAX_CONDITION_VALUES} values in the training split, "
            f"and {directory} has {len(values):,}: {format_truncated_list(sorted(values))}. "
            "Choose a categorical attribute, or bin a continuous one."
        )
    return Condition(attribute, (*sorted(values - {UNKNOWN}), UNKNOWN))


def shuffle_condition(shards: Shards, split: str, condition: Condition, seed: int) -> dict[str, str]:
    """Returns the `condition_overrides` of the shuffled control.

    An attribute that is constant for each subject is permuted between subjects, and any other between examples.
    """
    if condition.attribute == GENDER:
        return shuffle_values(shards.summary["splits"][split]["subject_genders"], seed)
    by_subject = _list_subject_values(shards, condition.attribute, split)
    if "" not in by_subject and all(len(values) == 1 for values in by_subject.values()):
        return shuffle_values({subject: value for subject, (value,) in by_subject.items()}, seed)
    records = shards.records(split)
    return shuffle_values({get_example_key(r): condition.read_value(r.gender, r.attributes) for r in records}, seed)


def _list_subject_values(shards: Shards, attribute: str, split: str) -> dict[str, set[str]]:
    names = shards.summary["splits"]["train"].get("attributes") or ()
    stored_name = next((name for name in names if normalize_attribute_name(name) == attribute), attribute)
    counts = shards.count_categories(stored_name)[split]
    return {subject: set(map(normalize_attribute_value, categories)) for subject, categories in counts.items()}


def shuffle_values(values: Mapping[str, str], seed: int) -> dict[str, str]:
    """Permutes `values` between their keys, so that every true value gets the same distribution of assigned ones.

    With few keys, a uniform permutation is often correlated enough with the true values to leak them.
    """
    rng, keys = np.random.default_rng(seed), sorted(values)
    keys = sorted((keys[index] for index in rng.permutation(len(keys))), key=values.__getitem__)
    counts = sorted(collections.Counter(values.values()).items())
    evenly_spaced = [
        ((index + offset) / count, value)
        for offset, (value, count) in zip(rng.random(len(counts)), counts, strict=True)
        for index in range(count)
    ]
    return {key: value for key, (_, value) in zip(keys, sorted(evenly_spaced), strict=True)}
