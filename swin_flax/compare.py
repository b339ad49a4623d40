"""Tests whether candidate runs outperform baseline runs on the same examples, allowing for subjects and seeds."""

from swin_flax import cli
from swin_flax.model_flags import add_analysis_flags, get_analysis_arguments


def main(argv: list[str]) -> None:
    parser = cli.create_parser("compare", __doc__)
    run_help = "one for each seed: a workdir, an output of `evaluate`, or a predictions CSV"
    parser.add_argument("--baseline", nargs="+", action="extend", metavar="RUN", required=True, help=run_help)
    parser.add_argument("--candidate", nargs="+", action="extend", metavar="RUN", required=True, help=run_help)
    parser.add_argument("--output", metavar="DIR", required=True)
    parser.add_argument("--positive", metavar="CLASS", help="the label that `probability` is of, in external files")
    add_analysis_flags(parser)
    options = parser.parse_args(argv)

    from swin_flax.evaluation.analysis import AnalysisOptions
    from swin_flax.evaluation.comparison import write_comparison

    analysis_options = AnalysisOptions(**get_analysis_arguments(options))
    print(write_comparison(options.baseline, options.candidate, options.output, options.positive, analysis_options))


if __name__ == "__main__":
    cli.run_command(main)
