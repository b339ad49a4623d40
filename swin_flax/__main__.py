"""`swin-flax VERB` runs the same code as `python -m swin_flax.VERB`."""

import argparse
import importlib
import sys

from swin_flax import __version__, cli

VERBS = (
    "prepare",
    "train",
    "evaluate",
    "predict",
    "explain",
    "embed",
    "compare",
    "sweep",
    "export",
    "monitor",
    "convert_weights",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="swin-flax", epilog="Run `swin-flax VERB --help` for a command's flags.")
    parser.add_argument("--version", action="version", version=f"swin-flax {__version__}")
    parser.add_argument("verb", choices=VERBS, type=lambda verb: verb.replace("-", "_"))
    verb = parser.parse_args(sys.argv[1:2]).verb
    cli.run_command(importlib.import_module(f"swin_flax.{verb}").main, sys.argv[2:])


if __name__ == "__main__":
    main()
