"""Writes a trained model as one ONNX or StableHLO file, after checking it against the JAX model."""

from swin_flax import cli
from swin_flax.core.errors import UserError


def main(argv: list[str]) -> None:
    parser = cli.create_parser("export", __doc__)
    parser.add_argument("--model", help="a workdir or a bundle (default: the packaged eye-state model)")
    parser.add_argument("--format", choices=("onnx", "stablehlo"), default="onnx", help="(default: onnx)")
    parser.add_argument("--output", required=True, help="the file to write")
    parser.add_argument("--int8", action="store_true", help="quantize an ONNX model; needs --data")
    parser.add_argument("--data", help="prepared data: --int8 calibrates on its training split")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    args = parser.parse_args(argv)
    if args.int8 and args.format != "onnx":
        raise UserError("--int8 goes with --format onnx.")
    if args.int8 != (args.data is not None):
        raise UserError("--int8 and --data go together: calibration needs the data that the model was trained on.")

    from etils import epath

    from swin_flax.core.locks import lock_path
    from swin_flax.inference.model import PACKAGED_BUNDLE

    output = epath.Path(args.output)
    if output.is_dir():
        raise UserError(f"--output {output} is a directory. Name a file, such as {output / f'model.{args.format}'}.")
    with lock_path(output):
        if output.exists() and not args.overwrite:
            raise UserError(f"{output} exists. Name another --output, or add --overwrite to replace it.")
        from swin_flax import runtime
        from swin_flax.exporting.exporter import disable_unused_plugins, export_model

        runtime.enable_compilation_cache()
        disable_unused_plugins()
        print(export_model(PACKAGED_BUNDLE if args.model is None else args.model, args.format, output, args.data))


if __name__ == "__main__":
    cli.run_command(main)
