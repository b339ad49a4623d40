"""Runs the user's files and modules, which register backbones, losses, fusions, augmentations and data sets."""

import contextlib
import functools
import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from swin_flax.core.errors import UserError

ENTRY_POINT_GROUP = "swin_flax.plugins"

_loaded_plugins: dict[str, None] = {}


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Runs a Python file, or imports a module, for its registrations.

    The file's directory, or for a module the working directory, is appended to `sys.path`.

    Raises:
        UserError: `plugin` does not exist, or raises an exception. The message names the file and the line.
    """
    name = os.fspath(plugin)
    file = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib raises for an unknown user.
    is_file = file.is_file() and (file.suffix == ".py" or not name.isidentifier())
    if not is_file and (name.endswith(".py") or not all(part.isidentifier() for part in name.split("."))):
        raise UserError(f"--plugin {name} is neither a Python file nor the name of a module.")
    name, directory = (str(file.resolve()), file.resolve().parent) if is_file else (name, Path.cwd())
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    with translate_errors(name if is_file else name.replace(".", os.sep), f"the plugin {plugin} cannot be loaded"):
        # cloudpickle copies the functions of a file that `runpy` ran, so loader workers need no import.
        (runpy.run_path if is_file else importlib.import_module)(name)
    _loaded_plugins[name] = None


def get_loaded_plugins() -> tuple[str, ...]:
    """Returns the arguments of `load_plugin` that give a spawned process the same plugins."""
    return tuple(_loaded_plugins)


@functools.cache
def load_installed_plugins() -> None:
    """Imports the module of each entry point in `ENTRY_POINT_GROUP`."""
    from importlib.metadata import entry_points  # Slow, and built-in names do not need it.

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        path = entry_point.module.replace(".", os.sep)
        with translate_errors(path, f"the installed plugin {entry_point.name} cannot be loaded"):
            entry_point.load()


@contextlib.contextmanager
def translate_errors(path: str, failure: str, advice: str = "") -> Iterator[None]:
    """Raises any exception of the user's code as a `UserError`.

    Args:
        path: The user's file, or a part of its path. The message starts with the innermost line in that file.
        failure: What failed, as a clause.
        advice: Sentences that end the message.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if path in frame.filename]
        location = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else path
        cause = " ".join(str(error).split()).removesuffix(".")
        cause = cause if isinstance(error, UserError) else f"{type(error).__name__}: {cause}"
        raise UserError(f"{location}: {failure}: {cause}. {advice}".rstrip()) from error
