"""The training loop: steps, metrics, checkpoints, validation and early stopping."""

import collections
import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from swin_flax.core.errors import UserError
from swin_flax.core.memory import release_freed_memory
from swin_flax.training import distributed
from swin_flax.training.checkpoints import CheckpointStore
from swin_flax.training.evaluator import Evaluator
from swin_flax.training.metric_writer import MetricWriter
from swin_flax.training.optimizer import compute_rates
from swin_flax.training.progress import Progress
from swin_flax.training.signals import SAVE_REQUEST, Preempted
from swin_flax.training.state import Tensors, TrainState
from swin_flax.training.throughput import ThroughputMeter
from swin_flax.weights.bundle import save_bundle
from swin_flax.weights.metadata import ModelInfo

# Saving and validation fragment the heap block that steps reuse. For this many steps, freed memory is released.
MEMORY_RELEASE_STEPS = 2

logger = logging.getLogger(__name__)


class Trainer:
    """Trains from `state` and `progress` to the end, and leaves the best bundle in the workdir.

    An epoch's checkpoint precedes its validation. So the write overlaps with it, a signal during validation loses no
    step, and a resumed run takes the same decisions as an uninterrupted one.
    """

    def __init__(
        self,
        workdir: epath.Path,
        evaluator: Evaluator,
        checkpoints: CheckpointStore,
        info: ModelInfo,
        teacher: Tensors,
        state: TrainState,
        progress: Progress,
    ) -> None:
        self.workdir, self.evaluator, self.checkpoints, self.info = workdir, evaluator, checkpoints, info
        self.teacher, self.state, self.progress = teacher, state, progress
        self.steps, self.signals, self.config = evaluator.steps, evaluator.signals, evaluator.steps.config
        self.steps_per_epoch = evaluator.data.steps_per_epoch
        self.remaining_steps = range(progress.step, self.config.train.epochs * self.steps_per_epoch)
        self.meter = ThroughputMeter(self.remaining_steps, self.config.data.batch_size)
        self.writer = MetricWriter(workdir, progress.log_row_count) if distributed.is_primary_host() else None
        self._pending: collections.deque[tuple[int, float, Any]] = collections.deque()  # Step, learning rate, metrics.
        self._profiler = contextlib.ExitStack()

    def train(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.meter.show_progress())
            stack.push(self._profiler)
            if self.writer:
                stack.callback(self.writer.close)
            batches = stack.enter_context(self.evaluator.data.open_training_batches(self.remaining_steps))
            try:
                self._run_epochs(batches)
            except Preempted:
                self.checkpoints.wait_until_saved()
                logger.info("Saved step %d. Run the same command to continue.", self.progress.step)
                raise
            self.checkpoints.wait_until_saved()

    def _run_epochs(self, batches: Iterator[Any]) -> None:
        progress = self.progress
        while True:
            if progress.step % self.steps_per_epoch == 0 and progress.step > progress.validated_step:
                with self.meter.pause():
                    self._run_validation()
            if progress.step >= self.remaining_steps.stop:
                return
            if progress.should_stop_early(self.config.train.patience):
                logger.info("Stopping early: no lower validation loss in %d epochs.", progress.epochs_since_best)
                return
            request = self._run_step(batches)
            if request or progress.step % self.steps_per_epoch == 0:
                request = max(request, self._collect_metrics(max_pending=0))
                self._save_checkpoint()
            if request > SAVE_REQUEST:
                raise Preempted(request)

    def _run_step(self, batches: Iterator[Any]) -> int:
        """Dispatches a step before it waits for the previous one, so the devices stay busy. Returns the request."""
        step = self.progress.step
        self._update_profiler(step)
        batch = self.meter.get_next_batch(batches)
        rates = compute_rates(step, self.config, self.steps_per_epoch, self.progress.plateau_scale)
        seed_and_step = np.uint32(self.config.seed), np.uint32(step)
        inputs = batch, seed_and_step, rates, self.signals.get_request(), self.teacher
        if step == self.remaining_steps.start:
            self._compile_step(inputs)
        if step < self.checkpoints.latest_step + MEMORY_RELEASE_STEPS:
            release_freed_memory()
        self.state, metrics = self.steps.train_step(self.state, *inputs)
        if step == self.remaining_steps.start:
            logger.info("Training from step %d of %d.", step, self.remaining_steps.stop)
            self.meter.restart()  # Compilation is excluded from the throughput.
        self.progress.step += 1
        self._pending.append((step + 1, float(rates.backbone), metrics))
        return self._collect_metrics(max_pending=1)

    def _compile_step(self, inputs: tuple[Any, ...]) -> None:
        # Compiled ahead of the call, so that the compiler's memory is released before the step allocates.
        self.steps.train_step.lower(self.state, *inputs).compile()
        # On a CPU a step with unready inputs goes to another thread, and so does each one after it. There, glibc maps
        # its working memory afresh every time.
        jax.block_until_ready((self.state, inputs))

    def _collect_metrics(self, max_pending: int) -> int:
        """Checks and logs all but the last `max_pending` steps, and returns the maximum of the hosts' requests."""
        request = 0
        while len(self._pending) > max_pending:
            step, learning_rate, metrics = jax.device_get(self._pending.popleft())
            request = max(request, int(metrics.pop("request")))
            if not np.isfinite(list(metrics.values())).all():
                self._raise_diverged("loss or its gradient", step)
            sums = self.progress.metric_sums
            for name, value in (metrics | {"steps": 1}).items():
                sums[name] = sums.get(name, 0) + float(value)
            self.meter.count_step()
            if step % self.config.train.log_steps == 0 or step % self.steps_per_epoch == 0:
                step_count = sums.pop("steps")
                means = {f"train/{name}": sums.pop(name) / step_count for name in sorted(sums)}
                throughput = self.meter.report_throughput(step, means["train/loss"])
                self._write_metrics(step, means | {"learning_rate": learning_rate} | throughput)
        return request

    def _write_metrics(self, step: int, values: dict[str, float]) -> None:
        self.progress.log_row_count += 1
        if self.writer:
            self.writer.write({"step": step, "epoch": step / self.steps_per_epoch} | values)

    def _save_checkpoint(self) -> None:
        with self.meter.pause():
            if self.writer:
                self.writer.sync()
            self.checkpoints.save(self.steps.unstack_state(self.state), self.progress)
        self.signals.reset_save_timer()

    def _run_validation(self) -> None:
        step, epoch = self.progress.step, self.progress.step // self.steps_per_epoch
        tensors = self.evaluator.get_evaluation_weights(self.state)
        metrics, _ = self.evaluator.evaluate_split(tensors, "validation")
        if not math.isfinite(metrics["loss"]):
            self._raise_diverged("validation loss", step)
        is_best = self.progress.record_validation(epoch, metrics, self.config.optimizer)
        self._write_metrics(step, {f"validation/{name}": value for name, value in metrics.items()})
        summary = f"validation loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.2%}"
        logger.info("Epoch %d of %d: %s%s", epoch, self.config.train.epochs, summary, " (best)" * is_best)
        if is_best:
            host_tensors = self.steps.fetch_tensors(tensors)
            if distributed.is_primary_host():
                save_bundle(self.workdir / "model", self.info, host_tensors)

    def _raise_diverged(self, quantity: str, step: int) -> None:
        self.checkpoints.wait_until_saved()
        steps = self.checkpoints.list_steps()
        kept = f"Checkpoints kept: step {' and '.join(map(str, steps))}." if steps else "No checkpoint was due yet."
        raise UserError(
            f"The {quantity} is not finite at step {step}. {kept} "
            "Try a lower optimizer.learning_rate or a longer warm-up, in a new workdir."
        )

    def _update_profiler(self, step: int) -> None:
        compute = self.config.compute
        profiled_step_count = step - self.remaining_steps.start - compute.profile_start
        if compute.profile_steps and profiled_step_count in (0, compute.profile_steps):
            jax.block_until_ready(self.state)
            if profiled_step_count == 0:
                self._profiler.enter_context(jax.profiler.trace(str(self.workdir / "profile")))
            else:
                self._profiler.close()
