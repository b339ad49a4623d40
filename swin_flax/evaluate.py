"""Evaluates a model on prepared data, a predictions file, or detected events, with fairness, intervals and a report."""

import argparse

from swin_flax import cli
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class
from swin_flax.events.flags import add_event_flags, validate_event_flags
from swin_flax.model_flags import (
    add_analysis_flags,
    add_attribute_flag,
    add_kernels_flag,
    configure_runtime_for_model,
    get_analysis_arguments,
)


def main(argv: list[str]) -> None:
    parser = cli.create_parser("evaluate", __doc__)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--model", help="a workdir, a bundle or an exported model")
    inputs.add_argument("--predictions", metavar="CSV", help="a table with the columns label and probability")
    inputs.add_argument("--events", metavar="DIR_OR_CSV", help="`monitor --output`, or per-frame predictions")
    parser.add_argument("--data", metavar="DIR", help="shards from `prepare`, for --model")
    parser.add_argument("--split", help="which split of --data (default: test)")
    parser.add_argument("--output", metavar="DIR", required=True)
    parser.add_argument("--no-faces", action="store_true", help="omit all images of people from the report")
    parser.add_argument("--positive", metavar="CLASS", help="the label that `probability` is of, for --predictions")
    add_analysis_flags(parser)
    add_attribute_flag(parser, "give a conditioned model this value instead of each record's")
    parser.add_argument("--batch-size", type=int, metavar="N", help="raise it on an accelerator")
    add_kernels_flag(parser)
    add_event_flags(parser)
    options = parser.parse_args(argv)
    if validate_event_flags(parser, options):
        from swin_flax.events.command import evaluate_events

        print(evaluate_events(options, parser))
        return
    if options.model is not None and (not options.data or options.positive):
        parser.error("--model needs --data, and takes the positive class from it")
    if options.model is None and (options.data or options.split or options.attributes):
        parser.error("--data, --split and --attribute apply only to --model")
    print(_evaluate_file(options) if options.model is None else _evaluate_model(options))


def _evaluate_file(options: argparse.Namespace) -> str:
    from etils import epath

    from swin_flax.evaluation import outputs
    from swin_flax.evaluation.analysis import AnalysisOptions, evaluate_predictions
    from swin_flax.evaluation.report import render_report

    directory, path = epath.Path(options.output), epath.Path(options.predictions)
    if path.is_dir():
        raise UserError(f"--predictions {path} is a directory, and must be a CSV file.")
    predictions, provenance = outputs.read_results(path, options.positive)
    if provenance.dataset and parse_class(options.positive or "1") not in ("1", predictions.class_names[1]):
        raise UserError(f"--positive {options.positive} does not apply: `evaluate` wrote {path} with its classes.")
    evaluation = evaluate_predictions(predictions, provenance, AnalysisOptions(**get_analysis_arguments(options)))
    with outputs.open_output_directory(
        directory, outputs.METRICS_FILE, [outputs.REPORT_FILE, outputs.TABLES_DIRECTORY]
    ):
        return outputs.write_results(directory, evaluation, render_report(evaluation), input_file=path)


def _evaluate_model(options: argparse.Namespace) -> str:
    configure_runtime_for_model(options.model)
    from swin_flax.evaluation.model_evaluation import evaluate_model

    result = evaluate_model(
        options.model,
        options.data,
        output=options.output,
        split=options.split or "test",
        attributes=options.attributes,
        batch_size=options.batch_size,
        kernels=options.kernels,
        faces=not options.no_faces,
        **get_analysis_arguments(options),
    )
    return result["summary"]


if __name__ == "__main__":
    cli.run_command(main)
