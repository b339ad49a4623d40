"""An image of sample crops of each class, to check faces and labels by eye."""

import collections
import random
from collections.abc import Sequence
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import PIL.ImageOps

from input_pipeline.shards import Record, decode_crop

CONTACT_SHEET_FILE = "contact_sheet.png"
_COLUMN_COUNT, _MAX_CLASSES = 14, 12
_CELL_SIZE, _GAP, _TITLE_HEIGHT, _LEFT_MARGIN = 80, 4, 26, 84  # Pixels.


class ContactSheet:
    """Keeps a reservoir sample of the records of each class."""

    def __init__(self, class_names: Sequence[str], crop_types: Sequence[str]) -> None:
        self._class_names, self._crop_types = class_names, crop_types
        self._samples: dict[int, list[Record]] = collections.defaultdict(list)
        self._counts: collections.Counter[int] = collections.Counter()
        self._rows_per_crop_type = 4 if len(crop_types) == 1 else 1
        self._rng = random.Random(0)

    def add(self, record: Record) -> None:
        self._counts[record.label] += 1
        sample, sample_size = self._samples[record.label], _COLUMN_COUNT * self._rows_per_crop_type
        if len(sample) < sample_size:
            sample.append(record)
        elif (index := self._rng.randrange(self._counts[record.label])) < sample_size:
            sample[index] = record

    def save(self, path: Path) -> None:
        labels, pitch = sorted(self._samples)[:_MAX_CLASSES], _CELL_SIZE + _GAP
        class_height = _TITLE_HEIGHT + self._rows_per_crop_type * len(self._crop_types) * pitch
        sheet = PIL.Image.new("RGB", (_LEFT_MARGIN + _COLUMN_COUNT * pitch, class_height * len(labels)), "white")
        draw = PIL.ImageDraw.Draw(sheet)
        title_font, row_font = PIL.ImageFont.load_default(17), PIL.ImageFont.load_default(13)
        for class_index, label in enumerate(labels):
            top, title = class_index * class_height + _TITLE_HEIGHT, self._class_names[label]
            draw.text((_GAP, top - _GAP), f"{title} ({self._counts[label]:,})", "black", title_font, "ld")
            for type_index, crop_type in enumerate(self._crop_types):
                draw.text((_GAP, top + type_index * pitch + _CELL_SIZE // 2), crop_type, "black", row_font, "lm")
                for index, record in enumerate(self._samples[label]):
                    row, column = divmod(index, _COLUMN_COUNT)
                    crop = PIL.Image.fromarray(decode_crop(record.crops[crop_type]))
                    cell = PIL.ImageOps.pad(crop, (_CELL_SIZE, _CELL_SIZE), color="white")
                    sheet.paste(cell, (_LEFT_MARGIN + column * pitch, top + (row + type_index) * pitch))
        sheet.save(path, compress_level=1)
