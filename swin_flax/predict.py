"""Classifies images, directories and videos, and writes CSV to stdout."""

import sys

from swin_flax import cli
from swin_flax.model_flags import add_input_flags, add_kernels_flag, open_predictor, warn_if_no_faces


def main(argv: list[str]) -> None:
    parser = cli.create_parser("predict", __doc__)
    parser.add_argument("--model", help="a workdir, a bundle or an exported model (default: the packaged eye model)")
    add_input_flags(parser, every=1)
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: by input size and device")
    add_kernels_flag(parser)
    flags = parser.parse_intermixed_args(argv)

    from tqdm import tqdm

    from swin_flax.core.table_writing import TableWriter

    predictor = open_predictor(flags, flags.batch_size, flags.kernels)
    predictions = predictor.stream(
        flags.inputs, gender=flags.gender, attributes=flags.attributes, cropped=flags.cropped, every=flags.every
    )
    table, statuses = TableWriter(sys.stdout, predictor.column_names), set[str]()
    # On a terminal the rows themselves show progress.
    for prediction in tqdm(predictions, unit="frame", disable=sys.stdout.isatty() or None, leave=False):
        table.write(predictor.format_row(prediction))
        statuses.add(prediction.status)
    warn_if_no_faces(statuses, predictor)


if __name__ == "__main__":
    cli.run_command(main)
