"""A synthetic set with a planted effect, to check that a gender-aware model can find one.

A driver is drowsy when yawning, or when the eyelids are below a threshold that depends on gender. In 40% of the
frames the lids lie between the two thresholds, so no model without gender can pass 80% on average. Subjects come in
pairs of one man and one woman who look the same, so the image carries no information on gender.
"""

import numpy as np

from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.synthetic_faces import LIGHTING_GAINS, Appearance, draw_face
from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image
from swin_flax.core.errors import UserError

DEFAULT_EXAMPLE_COUNT = 6000
DEFAULT_SUBJECT_COUNT = 120
DROWSY_THRESHOLDS = {"male": 0.72, "female": 0.3}  # Invented: it says nothing about real people.
_EYE_OPENING_RANGES = ((0.0, 0.12), (0.45, 0.56), (0.9, 1.0))
_EYE_OPENING_PROBABILITIES = (0.125, 0.5, 0.375)  # With the yawns, half of the frames are drowsy.
_YAWN_PROBABILITY = 0.2
_PAIR_SPLITS = ("train", "test", "validation", "train", "train", "train", "test", "train", "train", "train")


@register_dataset("synthetic")
def read(*, example_count: int = DEFAULT_EXAMPLE_COUNT, seed: int = 0) -> Dataset:
    return generate_dataset(example_count, min(DEFAULT_SUBJECT_COUNT, example_count // 2 * 2), seed)


def generate_dataset(example_count: int, subject_count: int = DEFAULT_SUBJECT_COUNT, seed: int = 0) -> Dataset:
    if subject_count < 6 or subject_count % 2 or example_count < subject_count:
        raise UserError(
            "The synthetic set needs an even number of subjects, 6 or more, with an example each. "
            f"Got {subject_count=} and {example_count=}."
        )
    rng = np.random.default_rng(seed)
    appearances = [Appearance.sample(rng) for _ in range(subject_count // 2)]
    items, draw_arguments, subject_splits = [], {}, {}
    for index in range(subject_count):
        pair, gender = index // 2, tuple(DROWSY_THRESHOLDS)[index % 2]
        subject = f"synthetic{index:03d}"
        subject_splits[subject] = _PAIR_SPLITS[pair % len(_PAIR_SPLITS)]
        for frame in range(len(range(index, example_count, subject_count))):
            eye_opening = rng.uniform(*_EYE_OPENING_RANGES[rng.choice(3, p=_EYE_OPENING_PROBABILITIES)])
            is_yawning = rng.random() < _YAWN_PROBABILITY
            mouth_opening = rng.uniform(0.7, 1.0) if is_yawning else rng.uniform(0.0, 0.2)
            lighting = tuple(LIGHTING_GAINS)[rng.integers(len(LIGHTING_GAINS))]
            label = "drowsy" if is_yawning or eye_opening < DROWSY_THRESHOLDS[gender] else "alert"
            attributes = {"lighting": lighting, "glasses": "yes" if appearances[pair].glasses else "no"}
            path = f"{subject}/seed{seed}_{frame:04d}"
            items.append(Item(path, label, subject, gender, attributes=attributes))
            draw_arguments[path] = ([seed, index, frame], (eye_opening, mouth_opening, appearances[pair], lighting))

    def draw_item(item: Item) -> tuple[Image, Face]:
        frame_seed, arguments = draw_arguments[item.path]
        return draw_face(np.random.default_rng(frame_seed), *arguments)

    return Dataset(items, subject_splits=subject_splits, draw=draw_item)
