"""The data sets that `prepare` reads. Built-in readers and plugins register in the same way."""

import dataclasses
import importlib
import inspect
import os
import posixpath
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from input_pipeline.media.file_types import is_image, is_video
from swin_flax.core.errors import UserError
from swin_flax.core.registry import Decorated, Registration, Registry, select_arguments

if TYPE_CHECKING:
    from input_pipeline.datasets.dataset import Dataset
    from input_pipeline.datasets.source import Source

# The modules of this package that register a reader. They are imported on use, which keeps `--help` fast.
BUILT_IN_DATASETS = ("mrl", "nthu", "nthu_frames", "cew", "yawdd", "uta_rldd", "folder", "manifest", "synthetic")
FEATURE_DATASET = "features"  # It has rows instead of files, and so no reader of this type.
DATASETS = Registry[Callable[..., "Dataset"]](
    "dataset", "a function read(source) that returns a Dataset of Items, each with a path and a label as strings"
)
_OPTION_FLAGS = {
    "annotations": "--annotations",
    "tiers": "--tier",
    "default_label": "--default-label",
    "example_count": "--examples",
}


class _Layout(NamedTuple):
    expects: str
    download: Callable[[], os.PathLike[str]] | None


_layouts: dict[str, _Layout] = {}


def register_dataset(
    name: str, *, expects: str = "its images or videos", download: Callable[[], os.PathLike[str]] | None = None
) -> Callable[[Decorated], Decorated]:
    """Returns a decorator that makes a function `read(source: Source) -> Dataset` available as `--dataset name`.

    The function may also have the keyword-only parameters `seed`, `class_names`, `example_count`, `annotations`,
    `tiers` and `default_label`, which receive those flags. One that generates its images has no `source`.

    Args:
        name: The value of `--dataset`.
        expects: The expected files, as a noun phrase for error messages.
        download: Fetches the data when `--source` is absent, and returns its path.
    """
    decorator = DATASETS.register(name)
    if name.lower() == FEATURE_DATASET:
        raise UserError(f"The dataset {name!r} is built in. Choose another name.")
    if name.lower() in BUILT_IN_DATASETS:  # A plugin's registration of this name must fail, and not the package's.
        importlib.import_module(f"input_pipeline.datasets.{name.lower()}")
    if name not in DATASETS or not DATASETS.resolve(name).is_built_in:
        _layouts[name.lower()] = _Layout(expects, download)
    return decorator


def read_dataset(
    name: str, location: str | os.PathLike[str] | None, class_names: Collection[str] = (), seed: int = 0, **options: Any
) -> tuple["Dataset", "Source | None"]:
    """Runs a reader, and adds every file that it does not use to `Dataset.ignored`.

    Args:
        name: A registered name.
        location: The directory, zip file or manifest. None downloads or generates the data.
        class_names: The classes that the user named, which `folder` needs for an ambiguous layout.
        seed: The seed of a generated data set.
        **options: Any of `annotations`, `tiers`, `default_label` and `example_count`.

    Raises:
        UserError: `location` is missing or has no file of this data set, or the reader does not take a given option.
    """
    from input_pipeline.datasets.source import open_source

    name = name.lower()
    for module in [name] if name in BUILT_IN_DATASETS else () if name in DATASETS else BUILT_IN_DATASETS:
        importlib.import_module(f"input_pipeline.datasets.{module}")
    registration, (expects, download) = DATASETS.resolve(name), _layouts[name]
    options = {key: value for key, value in options.items() if value}
    arguments = select_arguments(registration.component, class_names=class_names, seed=seed, **options)
    for key in sorted(options.keys() - arguments.keys()):
        owner = "synthetic" if key == "example_count" else "manifest"
        raise UserError(f"--dataset {name} does not take {_OPTION_FLAGS[key]}, which is for --dataset {owner}.")
    parameters = inspect.signature(registration.component).parameters.values()
    if all(parameter.kind is parameter.KEYWORD_ONLY for parameter in parameters):
        if location:
            raise UserError(f"--dataset {name} generates its images, and does not take --source.")
        return _run_reader(registration, **arguments), None
    if not (location := location or (download and download())):
        raise UserError(f"--dataset {name} needs --source: a directory or zip file with {expects}.")
    source = open_source(location)
    dataset = _run_reader(registration, source, **arguments)
    if not dataset.items:
        files = source.files
        content = f"It has {len(files):,} files, such as {next(iter(files))}" if files else "It is empty"
        raise UserError(f"--dataset {name} expects {expects}, and {source.location} has none. {content}.")
    # A manifest given as --source selects its files, and its directory may hold anything.
    unused = {} if source.named_file else _find_unused_files(name, dataset, source)
    return dataclasses.replace(dataset, ignored={**unused, **dataset.ignored}), source


def _run_reader(registration: Registration[Callable[..., "Dataset"]], *source: "Source", **arguments: Any) -> "Dataset":
    from input_pipeline.datasets.dataset import normalize_dataset

    with registration.translate_errors():
        dataset = registration.component(*source, **arguments)
        if registration.is_built_in:
            return dataset
        dataset = normalize_dataset(dataset, has_source=bool(source))
    if not (draw := dataset.draw):
        return dataset

    def draw_item(item: Any) -> Any:
        with registration.translate_errors():
            image, face = draw(item)
            if image.dtype != "uint8" or image.shape[2:] != (3,):
                raise UserError(f"draw returned {image.dtype} pixels of shape {image.shape}, not uint8 RGB")
            return image, face

    return dataclasses.replace(dataset, draw=draw_item)


def _find_unused_files(name: str, dataset: "Dataset", source: "Source") -> dict[str, str]:
    """Returns the reason for each file that is neither an item nor was read as a table or a label file."""
    root = dataset.root
    used = {posixpath.normpath(f"{root}/{item.path}") if root else item.path for item in dataset.items}
    # A manifest's path may differ in case from the file's.
    other_case = {path.lower() for path in used - source.files.keys()}
    reasons = {ascii(name): "another file has the same name after normalization" for name in source.shadowed_names}
    for path in source.files:
        if not (path in used or path in source.metadata_paths or path.lower() in other_case):
            mismatch = "the manifest does not list it" if name == "manifest" else f"it does not fit --dataset {name}"
            is_media = is_image(path) or is_video(path)
            reasons[path] = mismatch if is_media else "its suffix is not that of a supported image or video"
    return reasons
