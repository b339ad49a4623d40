"""A workdir's config.json and result.json, and whether a new job may continue its run."""

import json
import os
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from swin_flax.config.settings import flatten_config, resolve_config
from swin_flax.core.errors import UserError
from swin_flax.core.files import is_local, read_versioned_json, write_json
from swin_flax.training.metric_writer import EVENTS_DIRECTORY
from swin_flax.weights.metadata import LOG_FILE

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
RESULT_FILE = "result.json"

_LENGTH_SETTINGS = ("train.epochs", "train.patience")
# These do not change what a run computes. The data is compared by fingerprint, so it may move.
_EXECUTION_SETTINGS = (
    "compute.",
    "data.dir",
    "data.workers",
    "train.log_steps",
    "train.checkpoint_minutes",
    "train.report",
)


def validate_workdir(workdir: epath.Path) -> None:
    """Refuses a path that Orbax cannot use, or a directory with files that a run would overwrite."""
    if not is_local(workdir) and not os.fspath(workdir).startswith("gs://"):
        raise UserError(f"Orbax cannot checkpoint to {workdir}. Use a gs:// path, or mount the storage as a directory.")
    # Orbax globs the absolute path unescaped, and would commit checkpoints that it cannot read back.
    absolute_path = os.fspath(workdir.resolve() if is_local(workdir) else workdir)
    if set(absolute_path) & set("[*?"):
        raise UserError(
            f"Orbax cannot checkpoint under {absolute_path}, which has [, * or ? in it. Use another --workdir."
        )
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"--workdir {workdir} is a file. Name a directory.")
    if not (workdir / CONFIG_FILE).exists():
        for name in ("checkpoints", "model", "eval", EVENTS_DIRECTORY, LOG_FILE, RESULT_FILE):
            if (workdir / name).exists():
                raise UserError(
                    f"{workdir} holds {name} but no {CONFIG_FILE}, so it is not a run. Use another --workdir."
                )


def read_config(workdir: epath.Path) -> tuple[ConfigDict, str] | None:
    """Returns the config and the data fingerprint of the workdir's last job."""
    if not (workdir / CONFIG_FILE).exists():
        return None
    stored = read_versioned_json(workdir / CONFIG_FILE, FORMAT_VERSION)
    del stored["format_version"]
    fingerprint = stored.pop("data_fingerprint", "")
    return resolve_config(stored), fingerprint


def write_config(workdir: epath.Path, config: ConfigDict, fingerprint: str) -> None:
    write_json(
        workdir / CONFIG_FILE, {"format_version": FORMAT_VERSION, "data_fingerprint": fingerprint} | config.to_dict()
    )


def validate_continuation(
    workdir: epath.Path, stored: tuple[ConfigDict, str], config: ConfigDict, fingerprint: str
) -> bool:
    """Refuses a job that would not continue the stored run. Returns whether the run's length changed."""
    old, new = flatten_config(stored[0]), flatten_config(config)
    changed = [key for key in new if new[key] != old[key]]
    differences = [
        f"{key} was {json.dumps(old[key])} and is now {json.dumps(new[key])}"
        for key in changed
        if not key.startswith(_LENGTH_SETTINGS + _EXECUTION_SETTINGS)
    ]
    if fingerprint != stored[1]:
        differences.append(f"the data in data.dir ({config.data.dir}) is not the data that it trained on")
    if differences:
        raise UserError(f"{workdir} holds another run: {'; '.join(differences)}. Undo that, or use a new --workdir.")
    return any(key in _LENGTH_SETTINGS for key in changed)


def read_result(workdir: epath.Path) -> dict[str, Any] | None:
    """Returns the result, if the run has finished."""
    return read_versioned_json(workdir / RESULT_FILE, FORMAT_VERSION) if (workdir / RESULT_FILE).exists() else None


def write_result(workdir: epath.Path, result: dict[str, Any]) -> None:
    write_json(workdir / RESULT_FILE, {"format_version": FORMAT_VERSION} | result)
