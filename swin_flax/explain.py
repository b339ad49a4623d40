"""Draws a model's heat maps over each crop and the frame. Writes PNG files, and lists them as CSV on stdout."""

import sys

from swin_flax import cli
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class
from swin_flax.model_flags import add_input_flags, open_predictor, warn_if_no_faces

METHODS = {"gradcam": "Grad-CAM", "cam": "CAM"}
_OUTPUT_SUFFIXES = tuple(f".{method}.png" for method in METHODS)


def main(argv: list[str]) -> None:
    parser = cli.create_parser("explain", __doc__)
    parser.add_argument("--model", help="a workdir or a bundle (default: the packaged eye model)")
    add_input_flags(parser, every=30)
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--method", choices=METHODS, default="gradcam", help="cam needs a linear head")
    parser.add_argument("--class", dest="target", metavar="CLASS", help="the class to explain (default: the predicted)")
    flags = parser.parse_intermixed_args(argv)

    from etils import epath

    from input_pipeline.media.file_types import is_video
    from swin_flax.core.files import write_atomically
    from swin_flax.core.locks import lock_directory
    from swin_flax.core.table_writing import TableWriter
    from swin_flax.inference import drawing
    from swin_flax.inference.heat_maps import Explainer
    from swin_flax.inference.inputs import list_inputs
    from swin_flax.inference.model import PACKAGED_BUNDLE

    flags.model = PACKAGED_BUNDLE if flags.model is None else flags.model
    predictor = open_predictor(flags)
    class_names = predictor.class_names
    if flags.target and parse_class(flags.target) not in class_names:
        raise UserError(f"--class {flags.target} is not one of the model's classes: {', '.join(class_names)}.")
    target = class_names.index(parse_class(flags.target)) if flags.target else None
    explainer = Explainer(predictor.model, flags.method)
    # The output of an earlier run may be among the inputs.
    paths = [path for path in list_inputs(flags.inputs) if not str(path).endswith(_OUTPUT_SUFFIXES)]
    examples = predictor.read_examples(
        paths, gender=flags.gender, attributes=flags.attributes, cropped=flags.cropped, every=flags.every
    )
    with lock_directory(flags.output):
        table, statuses, used_stems = (
            TableWriter(sys.stdout, [*predictor.column_names, "picture"]),
            set[str](),
            set[str](),
        )
        for frame, example in examples:
            statuses.add(frame.status)
            if example is None or frame.image is None:
                table.write([*predictor.format_row(predictor.build_prediction(frame, None)), None])
                continue
            explanation = explainer.explain(example, target)
            maps, probabilities = explanation.maps, explanation.probabilities
            stem = epath.Path(str(frame.path)).stem[:60] + f"_{frame.index:06d}" * bool(
                frame.index or is_video(frame.path)
            )
            path = epath.Path(flags.output) / f"{_reserve_unique_stem(stem, used_stems)}.{flags.method}.png"
            overlay = (
                drawing.draw_frame_overlay(frame.image, frame.face, maps, predictor.crop_settings)
                if frame.face
                else None
            )
            class_name, probability = class_names[explanation.target], probabilities[explanation.target]
            title = f"{METHODS[flags.method]} of {class_name} (probability {probability:.3f})"
            write_atomically(path, drawing.encode_image(drawing.draw_figure(overlay, maps, title), ".png"))
            table.write([*predictor.format_row(predictor.build_prediction(frame, probabilities)), str(path)])
    warn_if_no_faces(statuses, predictor)


def _reserve_unique_stem(stem: str, used_stems: set[str]) -> str:
    """Adds a suffix if needed, because files in different directories often share a name."""
    unique = f"{stem}-{len(used_stems)}" if stem.casefold() in used_stems else stem
    while unique.casefold() in used_stems:
        unique += "_"
    used_stems.add(unique.casefold())
    return unique


if __name__ == "__main__":
    cli.run_command(main)
