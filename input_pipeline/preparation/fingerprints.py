"""The serializers of everything that `prepare` hashes.

The serialized text is a file format. Its hashes decide whether an output is up to date, which interrupted jobs are
reused, and which split an example gets. So every name in it is a literal, and `repr` is applied to built-in types only.
"""

import hashlib
from collections.abc import Iterable, Sequence

from input_pipeline.annotations.labeling import IntervalLabels
from input_pipeline.datasets.dataset import Item, PerFrame
from input_pipeline.preparation.options import PrepareOptions
from input_pipeline.shards import IMAGE_FORMAT_VERSION


def hash_to_unit_interval(*key: str | int) -> float:
    """Returns a pseudorandom number in [0, 1) that is the same on every machine and with every NumPy version."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=6).digest()) / 2**48


def hash_request(
    dataset_name: str,
    options: PrepareOptions,
    class_values: Sequence[float] | None,
    job_keys: Iterable[str],
    items: Iterable[Item],
) -> str:
    """Returns `request` of summary.json, which covers the source's files and labels and the options."""
    split = options.split
    serialized_options = (
        f"Options(split=SplitOptions(by={split.by!r}, resplit={split.resplit}, test_share={split.test_fraction}, "
        f"validation_share={split.validation_fraction}, folds={split.fold_count}, fold={split.fold_index}, "
        f"seed={split.seed}), positive={options.positive_class!r}, classes={options.classes!r}, "
        f"every={options.stride}, train_every={dict(options.train_strides)!r}, seat={options.seat or 'largest'!r}, "
        f"crops={options.crop_types!r})"
    )
    serialized_options += f"ordinal={tuple(class_values)}" if class_values else ""
    header = f"{IMAGE_FORMAT_VERSION}{dataset_name!r}{serialized_options}{''.join(map(repr, job_keys))}"
    return _hash_texts([header], map(serialize_item, items))


def hash_file_list(jobs: Iterable[tuple[int, Iterable[Item]]]) -> str:
    """Returns `source_fingerprint` of summary.json, from the byte count and the items of each job."""
    return _hash_texts(repr((byte_count, [item.path for item in items])) for byte_count, items in jobs)


def serialize_item(item: Item) -> str:
    attributes = ", ".join([f"{name!r}: {_serialize_value(value)}" for name, value in item.attributes.items()])
    subject = "" if item.is_subject_inferred else item.subject  # An inferred one follows from the other fields.
    return (
        f"Item(path={item.path!r}, label={_serialize_value(item.label)}, subject={subject!r}, "
        f"gender={item.gender!r}, split={item.split!r}, attributes={{{attributes}}}, frame={item.frame})"
    )


def _serialize_value(value: str | PerFrame | IntervalLabels) -> str:
    if isinstance(value, str):
        return repr(value)
    if isinstance(value, IntervalLabels):
        recording = value.recording
        intervals = [(float(x.start), float(x.end), x.label, dict(x.attributes)) for x in recording.intervals]
        return f"Intervals{(recording.unit, intervals, value.default_label, dict(recording.attributes))}"
    return f"PerFrame(digits={value.digits!r}, names={value.names!r}, path={value.path!r})"


def _hash_texts(*sections: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for section in sections:
        for text in section:
            digest.update(text.encode())
    return digest.hexdigest()[:16]
