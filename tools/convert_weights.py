"""`python -m tools.convert_weights` is the installed `swin_flax.convert_weights`."""

from swin_flax import cli
from swin_flax.convert_weights import main

if __name__ == "__main__":
    cli.run_command(main)
