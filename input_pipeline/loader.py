"""Shuffling and prefetching, with grain.

Training data is one infinite global sequence, determined by the seed. Host h of H reads the rows from
step * B + h * B / H, so global batches do not depend on the host or worker count, and the step alone is the position.
"""

import collections
import contextlib
import functools
import itertools
import signal
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ModuleSpec

import cv2
import grain

from input_pipeline.augmentation import AUGMENTATIONS
from input_pipeline.batches import Batch, BatchOptions, build_training_example, stack_examples
from input_pipeline.shards import Record, Shards
from swin_flax.core.memory import keep_freed_memory
from swin_flax.core.processes import exit_with_parent

_PREFETCH_COUNT = 2
_MIN_SHARED_MEMORY_BYTES = 2**16  # Smaller arrays are faster to pickle than to map.
_HIDDEN_MAIN_SPEC = ModuleSpec("__main__", None)


def create_training_batches(
    shards: Shards,
    options: BatchOptions,
    steps: range,
    *,
    seed: int,
    augmentation: str = "none",
    augment_on_device: bool = False,
    hide_probability: float = 0.0,
    sampling_groups: Sequence[Sequence[int]] | None = None,
) -> grain.MapDataset:
    """Returns this host's slice of the global batch of each step, as a lazy sequence.

    Args:
        shards: The prepared data, whose training split is read.
        options: The batch format and this host's slice.
        steps: The training steps to serve.
        seed: Determines the order of the records and every random parameter.
        augmentation: A name in `AUGMENTATIONS`.
        augment_on_device: Whether to leave the augmentation to `apply_device_augmentation`.
        hide_probability: The probability that an example's condition is replaced by `unknown`.
        sampling_groups: Record indices. If given, a pass samples one record from each group.
    """
    records = shards.records("train")
    dataset = grain.MapDataset.source(sampling_groups or records).seed(seed).shuffle().repeat()
    if sampling_groups:
        dataset = dataset.random_map(lambda indices, rng: records[indices[rng.integers(len(indices))]])
    build_example = functools.partial(
        build_training_example,
        options=options,
        augmentation=AUGMENTATIONS.resolve(augmentation),
        hide_probability=hide_probability,
        augment_on_device=augment_on_device,
    )
    examples = dataset.random_map(build_example)
    return grain.MapDataset.source(steps).map(
        lambda step: stack_examples([examples[row] for row in options.get_row_indices(step)])
    )


def compute_sampling_groups(records: Sequence[Record], max_per_subject: int) -> list[list[int]]:
    """Partitions the record indices of each subject and class into at most `max_per_subject` groups.

    Records with no subject are not limited: each is a group of its own.
    """
    indices_by_key = collections.defaultdict(list)
    for index, record in enumerate(records):
        indices_by_key[record.subject or index, record.label].append(index)
    return [
        indices[start::max_per_subject]
        for indices in indices_by_key.values()
        for start in range(min(max_per_subject, len(indices)))
    ]


def prefetch_batches(
    batches: Sequence[Batch] | grain.MapDataset,
    transfer: Callable[[Batch], Batch] = dict,
    *,
    process_count: int = 0,
    thread_count: int = 1,
) -> Generator[Batch, None, None]:
    """Yields `transfer(batch)` for each batch in order. Both reading and `transfer` run in the background.

    Args:
        batches: A lazy sequence. It must be picklable if `process_count` is positive.
        transfer: Runs in this process, for example to copy a batch to the devices.
        process_count: The number of worker processes that read.
        thread_count: The number of threads that read if `process_count` is 0.
    """
    if not len(batches):
        return
    # Read before any thread starts. The first record imports TFDS, which breaks concurrent imports in other threads.
    batch: Batch | None = transfer(batches[0])
    remaining = grain.MapDataset.source(batches)[1:]
    startup = contextlib.ExitStack()
    if process_count and len(remaining):
        startup.enter_context(_hide_main_script())
        dataset = grain.experimental.WithOptionsIterDataset(
            remaining.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
            grain.experimental.DatasetOptions(min_shm_size=_MIN_SHARED_MEMORY_BYTES),
        ).mp_prefetch(
            grain.MultiprocessingOptions(min(process_count, len(remaining)), per_worker_buffer_size=1),
            worker_init_fn=_initialize_worker,
        )
    else:
        dataset = remaining.to_iter_dataset(grain.ReadOptions(thread_count, prefetch_buffer_size=thread_count))
    with startup, contextlib.closing(iter(dataset.map(transfer))) as iterator, ThreadPoolExecutor(1) as executor:
        # Submitted before the first batch is yielded, so the workers start while the caller compiles its step.
        pending = collections.deque(executor.submit(next, iterator, None) for _ in range(_PREFETCH_COUNT))
        for index in itertools.count():
            if index == process_count:  # Each worker has delivered a batch.
                startup.close()
            if batch is None:
                return
            yield batch
            batch = pending.popleft().result()
            pending.append(executor.submit(next, iterator, None))


@contextlib.contextmanager
def _hide_main_script() -> Iterator[None]:
    """Keeps spawned workers from running the user's script, which may start training at its top level.

    multiprocessing does not import a main module whose spec is named `__main__`, and cloudpickle copies its functions.
    """
    main = sys.modules["__main__"]
    spec, main.__spec__ = main.__spec__, _HIDDEN_MAIN_SPEC
    try:
        yield
    finally:
        if spec is not _HIDDEN_MAIN_SPEC:  # Otherwise an overlapping loader restores it.
            main.__spec__ = spec


def _initialize_worker(_index: int, _count: int) -> None:
    cv2.setNumThreads(1)
    keep_freed_memory()
    # Slurm and Ctrl-C signal every process of a job, and the trainer needs batches until it has saved.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_IGN)
    exit_with_parent()
