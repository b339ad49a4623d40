"""Writes a model's features of prepared data to a Parquet table, with each record's source, label and attributes."""

from swin_flax import cli
from swin_flax.model_flags import add_attribute_flag, add_kernels_flag, configure_runtime_for_model


def main(argv: list[str]) -> None:
    parser = cli.create_parser("embed", __doc__)
    parser.add_argument("--model", help="a workdir or a bundle (default: the packaged eye model)")
    parser.add_argument("--data", metavar="DIR", required=True, help="shards from `prepare`")
    parser.add_argument("--output", metavar="FILE.parquet", required=True)
    parser.add_argument("--split", nargs="+", action="extend", help="which splits of --data (default: all)")
    add_attribute_flag(parser, "give a conditioned model this value instead of each record's")
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: by input size and device")
    add_kernels_flag(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace an existing --output")
    flags = parser.parse_args(argv)

    from swin_flax.inference.model import PACKAGED_BUNDLE

    model = str(PACKAGED_BUNDLE) if flags.model is None else flags.model
    configure_runtime_for_model(model)
    from swin_flax.inference.embedding import embed_dataset

    row_count = embed_dataset(
        model,
        flags.data,
        output=flags.output,
        splits=flags.split,
        attributes=flags.attributes,
        batch_size=flags.batch_size,
        kernels=flags.kernels,
        overwrite=flags.overwrite,
    )
    print(f"Wrote {row_count:,} embeddings to {flags.output}.")


if __name__ == "__main__":
    cli.run_command(main)
