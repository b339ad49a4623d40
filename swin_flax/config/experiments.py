"""Finds a config by name or path, and applies the command line's overrides."""

import dataclasses
import difflib
import fnmatch
import json
import os
import runpy
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from swin_flax.config.settings import REGISTRY_SETTINGS, SETTINGS, flatten_config, parse_setting, resolve_config
from swin_flax.core.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)

Overrides = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A config file: `get_config()`, and optionally `ROWS` (named variants) and `SEARCH` (for Algorithm 1)."""

    name: str
    base: Overrides
    rows: Mapping[str, Overrides] = dataclasses.field(default_factory=dict)
    search: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)

    def build_config(self, *overrides: Overrides) -> ConfigDict:
        return resolve_config(self.base, *overrides)


def list_packaged_configs() -> list[str]:
    return sorted(file.stem for file in CONFIG_DIRECTORY.glob("*.py"))


def load_experiment(reference: str) -> Experiment:
    """Loads a config file.

    Args:
        reference: A packaged name, a .py file or a run's config.json. `:ROW` after a name or a .py file selects one
            row, and `:PATTERN*` the rows that match.
    """
    if reference.lower().endswith(".json"):
        return _read_json(epath.Path(reference))
    name, _, row = reference.partition(":")
    experiment = _run_config_file(_find_config_file(name))
    if not row:
        return experiment
    if row in experiment.rows:
        return Experiment(
            f"{experiment.name}_{row}", {**experiment.base, **experiment.rows[row]}, {}, experiment.search
        )
    matching = {label: experiment.rows[label] for label in fnmatch.filter(experiment.rows, row)}
    if not matching:
        raise UserError(f"{name} has no row {row}. `train --config {name} --list-rows` lists them.")
    return dataclasses.replace(experiment, rows=matching)


def load_config(reference: str | os.PathLike[str], overrides: Overrides | None = None) -> ConfigDict:
    """Returns a validated config, whose settings can be assigned.

    Args:
        reference: A packaged name, a .py file or a run's config.json. `:ROW` selects one of a config's rows.
        overrides: Settings by dotted key, such as `{"model.backbone": "swin_nano"}`.

    Raises:
        UserError: There is no such config, row or setting, or a value is invalid.
    """
    experiment = load_experiment(reference := os.fspath(reference))
    if experiment.rows and ":" in reference:
        raise UserError(f"{reference} is a pattern, and a run has one row. Name it, or use `swin-flax sweep`.")
    return experiment.build_config(overrides or {})


def extend(reference: str) -> ConfigDict:
    """Returns another config, for a config file to start from."""
    return load_experiment(reference).build_config()


def split_overrides(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Parses `--config.KEY=VALUE` and `--config.KEY VALUE`. Returns the overrides and the other arguments."""
    overrides, other_arguments, remaining = {}, [], list(argv)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--config."):
            other_arguments.append(argument)
            continue
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals:
            has_no_value = not remaining or remaining[0].startswith("--")
            if has_no_value and not isinstance(SETTINGS.get(key, (False,))[0], bool):
                raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
            value = "true" if has_no_value else remaining.pop(0)
        overrides[key] = value if key in REGISTRY_SETTINGS else parse_setting(key, value)
    return overrides, other_arguments


def _find_config_file(name: str) -> Path:
    file = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib raises for an unknown user.
    if file.is_file():
        return file
    if file.stem.lower() in list_packaged_configs() and file.parent in (Path(), Path("configs")):
        return CONFIG_DIRECTORY / f"{file.stem.lower()}.py"
    close_matches = difflib.get_close_matches(file.stem, list_packaged_configs(), 1)
    hint = f"Did you mean {close_matches[0]}? " if close_matches else ""
    raise UserError(f"No config file or packaged config {name}. {hint}Packaged: {', '.join(list_packaged_configs())}.")


def _run_config_file(file: Path) -> Experiment:
    try:
        module = runpy.run_path(str(file))
        if "get_config" not in module:
            raise UserError("it defines no get_config()")
        config, rows, search = module["get_config"](), module.get("ROWS", {}), module.get("SEARCH", {})
        if not isinstance(config, ConfigDict | Mapping):
            raise UserError(f"get_config() returned {config!r}, and must return a config")
        if not _is_mapping_of(rows, ConfigDict | Mapping):
            raise UserError("ROWS must map each row's name to a dictionary of settings")
        if not _is_mapping_of(search, list | tuple | range):
            raise UserError("SEARCH must map each setting to a list or tuple of values")
        return Experiment(
            file.stem, flatten_config(config), {name: flatten_config(rows[name]) for name in rows}, search
        )
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        cause = " ".join(str(error.args[0] if isinstance(error, KeyError) and error.args else error).split())
        raise UserError(f"{file}{f', line {lines[-1]}' if lines else ''}: {cause}") from error


def _is_mapping_of(mapping: Any, value_type: Any) -> bool:
    return isinstance(mapping, Mapping) and all(
        isinstance(key, str) and isinstance(value, value_type) for key, value in mapping.items()
    )


def _read_json(file: epath.Path) -> Experiment:
    try:
        stored = flatten_config(json.loads(file.read_bytes()))
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{file} is not a JSON object of settings: {error}") from error
    for key in ("format_version", "data_fingerprint"):  # Metadata that a workdir adds.
        stored.pop(key, None)
    return Experiment(file.parent.name if file.stem == "config" and file.parent.name else file.stem, stored)
