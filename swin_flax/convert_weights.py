"""Converts a timm, Transformers or torchvision checkpoint for swin_flax, or one of our backbones for timm."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from swin_flax import cli
from swin_flax.core.errors import UserError

if TYPE_CHECKING:
    from swin_flax.weights.convert import BackboneWeights

logger = logging.getLogger("swin_flax.convert_weights")


def main(argv: list[str]) -> None:
    parser = cli.create_parser("convert_weights", __doc__)
    parser.add_argument(
        "--model",
        required=True,
        help="a hub name, a checkpoint file or directory, a converted directory, or a trained model. FILE:KEY "
        "chooses among several models in a checkpoint, such as last.pth:state_dict for the weights without EMA",
    )
    parser.add_argument("--output", required=True, help="a new or empty directory")
    parser.add_argument("--to", choices=("flax", "timm"), default="flax", help="the format to write (default: flax)")
    parser.add_argument("--backbone", help="the backbone's name (default: inferred from the tensors)")
    parser.add_argument("--stream", help="which encoder to take from a trained model that has several")
    parser.add_argument(
        "--image-size",
        type=int,
        nargs="+",
        metavar="PIXELS",
        help="the side, or the height and width, that a checkpoint was trained at (default: from its config, or a "
        "square that fits its position tables)",
    )
    args = parser.parse_args(argv)
    if args.image_size and (len(args.image_size) > 2 or not all(1 <= side <= 8192 for side in args.image_size)):
        parser.error(f"--image-size {args.image_size} must be one or two numbers from 1 to 8192")
    saved_size = args.image_size and (args.image_size[0], args.image_size[-1])

    from swin_flax.core.files import is_local
    from swin_flax.core.locks import CLAIM_FILE

    if not is_local(args.output):
        raise UserError(f"--output {args.output} is not on a local disk. Convert into a directory, then copy it there.")
    output = Path(args.output).expanduser().resolve()
    if output.is_file() or (any(output.glob("[!.]*")) and not (output / CLAIM_FILE).exists()):
        raise UserError(f"--output {args.output} already exists. Choose a new or empty directory, or remove that one.")

    from swin_flax.weights.converted import write_converted, write_for_timm
    from swin_flax.weights.metadata import has_bundle
    from swin_flax.weights.pretrained import read_weights

    model = Path(args.model).expanduser()
    if has_bundle(model):
        weights = _extract_encoder(model, args.stream)
        if args.backbone not in (None, weights.name):
            raise UserError(f"{args.model} is a {weights.name}, not a {args.backbone}. Leave out --backbone.")
        if saved_size not in (None, weights.image_size):
            raise UserError(f"{args.model} has image_size={weights.image_size}. Leave out --image-size.")
    elif args.stream:
        raise UserError(f"--stream chooses an encoder of a trained model, and {args.model} is not one. Leave it out.")
    else:
        weights = read_weights(args.model, args.backbone, saved_size=saved_size)
    (write_for_timm if args.to == "timm" else write_converted)(output, weights)
    value_count = sum(tensor.size for tensor in weights.tensors.values())
    height, width = weights.image_size
    contents = f"{len(weights.tensors)} tensors, {value_count:,} values"
    if args.to == "flax" and weights.head:
        contents += f", and a head of {weights.num_classes} classes"
    window = f" with window_size={weights.window_size}" if weights.window_size else ""
    print(f"{weights.name} at {height}x{width}{window}: {contents}, in {args.output}")


def _extract_encoder(model: Path, stream: str | None) -> "BackboneWeights":
    import jax

    from swin_flax.weights.bundle import load_bundle
    from swin_flax.weights.convert import BackboneWeights
    from swin_flax.weights.tensors import get_state_dict

    classifier, info = load_bundle(model)
    if stream is None and len(classifier.encoders) == 1:
        stream = classifier.streams[0]
    if stream not in classifier.streams:
        raise UserError(f"{model} has the streams {', '.join(classifier.streams)}. Choose one with --stream.")
    if info.architecture.normalisation != "pretrained":
        logger.warning(
            "This encoder was trained with data.normalisation=%s. Normalize its inputs likewise.",
            info.architecture.normalisation,
        )
    encoder = classifier.get_encoder(stream)
    return BackboneWeights(encoder.options.name, encoder.options.image_size, jax.device_get(get_state_dict(encoder)))


if __name__ == "__main__":
    cli.run_command(main)
