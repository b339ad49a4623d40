"""The entry point of every command: logs on stderr, and one message with exit code 2 for a UserError or OSError."""

import argparse
import atexit
import gc
import io
import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from swin_flax.core.errors import UserError
from swin_flax.core.plugins import load_plugin

_GC_THRESHOLD = 50_000


class _LoadPlugin(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        load_plugin(values)


def create_parser(verb: str, description: str | None, **options: Any) -> argparse.ArgumentParser:
    """Returns a command's parser. Its `--plugin` flag loads each plugin during parsing."""
    parser = argparse.ArgumentParser(prog=f"swin-flax {verb}", description=description, **options)
    parser.add_argument(
        "--plugin",
        action=_LoadPlugin,
        default=argparse.SUPPRESS,
        metavar="FILE_OR_MODULE",
        help="Python code that registers backbones, losses, fusions, augmentations or data sets; may repeat",
    )
    return parser


def run_command(command: Callable[[list[str]], int | None], argv: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that the locale cannot encode.
    # Importing and tracing create millions of long-lived objects, and every full collection traverses them.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    handler = logging.StreamHandler()
    for package in ("swin_flax", "input_pipeline"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    try:
        sys.exit(command(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:
        sys.exit(141)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
