"""Closed Eyes in the Wild (Song et al., 2014): eye patches or whole faces, in open and closed directories."""

import posixpath
import re

from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.source import Source
from swin_flax.core.errors import UserError

_WARNING = "CEW names its closed-eye photographs, not the people in them, so a person may leak between splits."


@register_dataset("cew", expects="directories such as closedLeftEyes and openLeftEyes, or ClosedFace and OpenFace")
def read(source: Source) -> Dataset:
    patches: list[Item] = []
    faces: list[Item] = []
    ignored = {}
    for path in source.images():
        directory = posixpath.basename(posixpath.dirname(path)).lower()
        stem = posixpath.splitext(posixpath.basename(path))[0]
        state = re.search(r"open|close", directory) or re.match(r"close", stem)
        if not state:
            ignored[path] = "its directory is named neither open nor closed"
            continue
        label = "open" if state[0] == "open" else "closed"
        name = re.sub(r"_[LRlr]$", "", stem)
        is_patch = name != stem or re.search(r"left|right", directory)
        (patches if is_patch else faces).append(Item(path, label, _parse_subject(name, label)))
    if patches and faces:
        raise UserError(
            f"{source.location} holds both eye patches ({patches[0].path}) and faces ({faces[0].path}). "
            "Give the directory of one release as --source."
        )
    return Dataset(patches or faces, "eye" if patches else None, ignored=ignored, leak_warnings=(_WARNING,))


def _parse_subject(name: str, label: str) -> str:
    """Open eyes are from LFW, as in Jane_Doe_0002; closed ones are named like closed_eye_0007.jpg_face_2."""
    return re.sub(r"_\d{4}$", "", name) if label == "open" else re.sub(r"(\.\w+)?_face_\d+$", "", name)
