"""Evaluates weights on a split across the mesh, counting each example once."""

import dataclasses
import itertools
import statistics
import time

import jax
import numpy as np
from clu.metrics import Average
from jaxtyping import Float

from swin_flax.training.data import RunData
from swin_flax.training.signals import SAVE_REQUEST, Preempted, SignalHandler
from swin_flax.training.state import Tensors, TrainState
from swin_flax.training.steps import StepFunctions

BATCH_NORM_REFRESH_STEPS = 50
LATENCY_RUN_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Evaluator:
    steps: StepFunctions
    data: RunData
    signals: SignalHandler

    def get_evaluation_weights(self, state: TrainState) -> Tensors:
        """Returns the weights to validate and save: the averaged ones if any, with recomputed BatchNorm statistics."""
        tensors = (state.average or state.params) | state.statistics | state.frozen
        if state.average and state.statistics:
            steps = range(min(BATCH_NORM_REFRESH_STEPS, self.data.steps_per_epoch))
            with self.data.open_training_batches(steps, augment=False) as batches:
                for index, batch in enumerate(batches):
                    tensors |= jax.block_until_ready(self.steps.refresh_statistics(tensors, batch, np.float32(index)))
        return tensors

    def evaluate_split(self, tensors: Tensors, split: str) -> tuple[dict[str, float], Float[np.ndarray, "n classes"]]:
        """Returns the loss, accuracy and example count, and each example's class probabilities."""
        probabilities, totals = [], dict[str, Average]()
        with self.data.open_evaluation_batches(split) as batches:
            outputs = (self.steps.eval_step(tensors, batch, self.signals.get_request()) for batch in batches)
            # `pairwise` dispatches the next batch before this one is fetched, so the devices stay busy.
            for output, _ in itertools.pairwise(itertools.chain(outputs, [None])):
                batch_probabilities, sums, request = jax.device_get(output)
                if request > SAVE_REQUEST:
                    raise Preempted(int(request))
                probabilities.append(batch_probabilities)
                totals = {name: totals[name].merge(value) if totals else value for name, value in sums.items()}
        example_count = int(totals["accuracy"].count)
        metrics = {name: float(total.compute()) for name, total in totals.items()} | {"examples": example_count}
        return metrics, np.concatenate(probabilities)[:example_count]

    def measure_latency_ms(self, tensors: Tensors) -> float:
        """Returns the milliseconds per example in a full batch, as paper 1 reports them."""
        with self.data.open_evaluation_batches("validation") as batches:
            batch = next(batches)
        durations = []
        for _ in range(LATENCY_RUN_COUNT):
            start = time.perf_counter()
            jax.block_until_ready(self.steps.eval_step(tensors, batch, self.signals.get_request()))
            durations.append(time.perf_counter() - start)
        return 1000 * statistics.median(durations) / len(batch["label"])
