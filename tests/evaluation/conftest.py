import dataclasses

import numpy as np
import pytest
from scipy import special

from swin_flax.evaluation.predictions import Column, Predictions


@dataclasses.dataclass(frozen=True)
class Population:
    """Drivers who differ in how well a model reads them, how often they are drowsy, and their number of frames."""

    separation: float = 2.0
    std: float = 0.5
    frames: int = 100
    frames_std: float = 0.0
    female_penalty: float = 0.0

    def sample_runs(self, rng, men, women, gains=(0.0,), gain_std=0.0):
        """One set of predictions for each gain, all on the same examples."""
        count = men + women
        sizes = np.maximum(8, self.frames * rng.lognormal(0, self.frames_std, count)).astype(int)
        subject = np.repeat(np.arange(count), sizes)
        female = subject >= men
        labels = (rng.random(len(subject)) < rng.uniform(0.3, 0.7, count)[subject]).astype(np.int64)
        subject_margin = (self.separation + self.std * rng.normal(size=count))[subject] - self.female_penalty * female
        shared_noise = 0.8 * rng.normal(size=len(subject))
        columns = {
            "subject": Column([f"s{index:06d}" for index in range(count)], subject),
            "gender": Column(["female", "male"], (~female).astype(np.int64)),
        }
        runs = []
        for gain in gains:
            margin = subject_margin + gain + gain_std * rng.normal(size=count)[subject]
            positive = special.expit(
                2 * ((2 * labels - 1) * margin + shared_noise + 0.6 * rng.normal(size=len(labels)))
            )
            runs.append(Predictions(("alert", "drowsy"), labels, np.stack([1 - positive, positive], axis=1), columns))
        return runs


@pytest.fixture
def make_population():
    return Population


@pytest.fixture
def make_binary_predictions():
    def make_predictions(labels, probabilities, **columns):
        positive = np.array(probabilities, float)
        columns = {name: Column.encode(values) for name, values in columns.items()}
        return Predictions(("alert", "drowsy"), np.array(labels), np.stack([1 - positive, positive], axis=1), columns)

    return make_predictions
