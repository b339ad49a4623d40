"""An eye model's training data: real eyes in their own splits, with synthetic eyes added to the training split."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from input_pipeline.preprocess import get_crop_views
from input_pipeline.shards import Shards
from input_pipeline.synthetic_eyes import render_eye
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_atomically
from swin_flax.core.labels import SPLITS
from swin_flax.core.table_writing import TableWriter

# Occluded eyes have random labels, so the model learns to predict 0.5 for them.
OCCLUDED_FRACTION = 0.2
# With `data.most_per_subject`, this sets the synthetic fraction of an epoch.
SYNTHETIC_SUBJECT_COUNT = 16

Row = tuple[bytes, str, str, str, str]  # Encoded image, label, subject, gender, split.


def write_mixture(shards: Shards, synthetic_count: int, archive: Path) -> None:
    """Writes a zip file with a manifest, for `prepare`."""
    if set(shards.class_names) != {"open", "closed"}:
        raise UserError(f"{shards.directory} has class_names={shards.class_names}. Expected open and closed.")
    content, manifest = io.BytesIO(), io.StringIO()
    table = TableWriter(manifest, ("path", "label", "subject", "gender", "split"))
    with zipfile.ZipFile(content, "w") as files:
        for index, (image, *cells) in enumerate(_generate_rows(shards, synthetic_count)):
            files.writestr(zipfile.ZipInfo(f"{index}.png"), image)
            table.write((f"{index}.png", *cells))
        files.writestr(zipfile.ZipInfo("manifest.csv"), manifest.getvalue())
    write_atomically(archive, content.getvalue())


def _generate_rows(shards: Shards, synthetic_count: int) -> Iterator[Row]:
    crop_types = [view["eye"] for view in get_crop_views(["eye"], shards.crop_types)]
    for split in SPLITS:
        for record, crop_type in ((record, name) for record in shards.records(split) for name in crop_types):
            yield record.crops[crop_type], shards.class_names[record.label], record.subject, record.gender, split
    rng = np.random.default_rng(0)
    for index in range(synthetic_count):
        is_closed = index % 2 == 1
        image = render_eye(rng, is_closed, is_occluded=rng.random() < OCCLUDED_FRACTION)
        yield (
            cv2.imencode(".png", image)[1].tobytes(),
            "closed" if is_closed else "open",
            f"drawn{index // 2 % SYNTHETIC_SUBJECT_COUNT}",
            "unknown",
            "train",
        )
