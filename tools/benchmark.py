"""Times swin_flax and its fastest peer in turn, on the same work. docs/performance.md gives the method."""

import argparse
import importlib
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

from swin_flax import cli
from swin_flax.core.errors import UserError
from tools import benchmarks
from tools.benchmarks.harness import EAGER_PEER_ENV_VAR, PEER_PYTHON_ENV_VAR, ProcessError, Row, build_unmeasured_row

Measurements = dict[str, Callable[[], list[Row]]]
HEADLINE_FIELDS = ("name", "case", "ours", "peer", "speedup", "unit", "note")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="a row, or the first words of several, as in cpu_train",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument(
        "--peer-python", help=f"Python with tools/peers/requirements.txt (default: ${PEER_PYTHON_ENV_VAR})"
    )
    parser.add_argument("--eager-peer", action="store_true", help="skip torch.compile, which takes minutes a model row")
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    args = parser.parse_args(argv)
    if args.peer_python:
        os.environ[PEER_PYTHON_ENV_VAR] = (
            str(Path(args.peer_python).absolute()) if os.sep in args.peer_python else args.peer_python
        )
    if args.eager_peer:
        os.environ[EAGER_PEER_ENV_VAR] = "1"
    selected = _select_measurements(_discover_measurements(), args.only)
    if args.list:
        print("\n".join(selected))
        return 0
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    failed = False
    for name, measure in selected.items():
        print(f"Measuring {name}", file=sys.stderr)
        try:
            measured = measure()
        except (UserError, ProcessError) as error:
            measured, failed = [build_unmeasured_row(name, str(error))], True
        print("\n".join(map(_format_row, measured)), flush=True)
        rows += measured
        if args.json:
            args.json.write_text(json.dumps(rows, indent=2) + "\n")
    return int(failed)


def _discover_measurements() -> Measurements:
    measurements: Measurements = {}
    for module in pkgutil.iter_modules(benchmarks.__path__, f"{benchmarks.__name__}."):
        try:
            measurements |= getattr(importlib.import_module(module.name), "ROWS", {})
        except ModuleNotFoundError as error:
            # The model rows also run where only some of the package's dependencies are installed.
            print(f"Skipping {module.name}, which needs {error.name}.", file=sys.stderr)
    return measurements


def _select_measurements(available: Measurements, only: list[str] | None) -> Measurements:
    selected = {} if only else available
    for prefix in only or ():
        matches = {name: measure for name, measure in available.items() if f"{name}_".startswith(f"{prefix}_")}
        if not matches:
            raise UserError(f"There is no benchmark named {prefix}. Choose from {', '.join(available)}.")
        selected |= matches
    return selected


def _format_row(row: Row) -> str:
    def format_value(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1e4 else str(value)

    parts = [
        f"{side} {format_value(row[side])} {row.get('unit', '')}" for side in ("ours", "peer") if row[side] is not None
    ]
    parts += [f"speedup {row['speedup']:.2f}x"] if row["speedup"] is not None else []
    parts += [row["note"]] if row.get("note") else []
    title = f"{row['name']} ({row['case']})" if row.get("case") else row["name"]
    details = [f"    {key}: {format_value(value)}" for key, value in row.items() if key not in HEADLINE_FIELDS]
    return "\n".join([f"{title}: {', '.join(parts)}", *details])


if __name__ == "__main__":
    cli.run_command(main)
