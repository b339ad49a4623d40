"""Trains many configurations and writes one table. Run the same command again to continue.

It runs the config's rows, times any grid, times the seeds, times the folds of the data. A config with a SEARCH runs
paper 1's Algorithm 1: random configurations with and without conditioning, then a local refinement of the best.
"""

import argparse

from swin_flax import cli
from swin_flax.config.experiments import load_experiment, split_overrides
from swin_flax.config.settings import parse_setting
from swin_flax.config.values import parse_path
from swin_flax.core.errors import UserError


def main(argv: list[str]) -> None:
    overrides, argv = split_overrides(argv)
    args = _build_parser().parse_args(argv)
    if (args.index is None) != (args.count is None) or (args.count is not None and not 0 <= args.index < args.count):
        raise UserError(f"--index={args.index} and --count={args.count} must both be given, with 0 <= index < count.")
    if not 1 <= args.samples <= 1000:
        raise UserError(f"--samples={args.samples} must be from 1 to 1000.")
    space = {key.removeprefix("config."): values for key, *values in args.grid}
    if len(space) < len(args.grid) or not all(space.values()) or "seed" in space:
        raise UserError("Give each setting once, as in `--grid model.fusion sum concat`. Seeds go in --seeds.")
    seeds = list(dict.fromkeys(parse_setting("seed", seed) for seeds in args.seeds for seed in seeds.split(",")))
    experiment = load_experiment(args.config)

    from etils import epath

    from swin_flax import runtime

    runtime.configure_runtime()
    from swin_flax.sweeps import candidates
    from swin_flax.sweeps.orchestration import run_sweep
    from swin_flax.sweeps.runner import Runner
    from swin_flax.training.workdir import validate_workdir

    # The command line overrides rows and searches. Reports are off unless a row or the command line enables them.
    rows = [
        candidates.Candidate({**experiment.base, "train.report": False, **settings, **overrides}, row_name=name)
        for name, settings in (experiment.rows or {"": {}}).items()
    ]
    planned = candidates.expand_grid(rows, candidates.parse_search_space(space))
    search = candidates.parse_search_space({k: v for k, v in experiment.search.items() if k not in overrides | space})
    if experiment.search:
        planned = candidates.sample_candidate_pairs(planned, search, args.samples, args.search_seed)
    validate_workdir(epath.Path(args.workdir) / "runs")
    runner = Runner(epath.Path(args.workdir), seeds, args.keep_checkpoints, args.retry_failed)
    print(run_sweep(runner, planned, {} if args.no_refine else search, args.min_gain, args.index or 0, args.count or 1))


def _build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("sweep", __doc__, epilog="--config.KEY=VALUE fixes a setting for every run.")
    parser.add_argument("--config", required=True, help="as for train; NAME:PATTERN* keeps the rows that match")
    parser.add_argument("--workdir", required=True, type=parse_path)
    parser.add_argument("--grid", nargs="+", action="append", default=[], metavar=("KEY", "VALUE"), help="may repeat")
    parser.add_argument("--seeds", nargs="+", default=[], metavar="SEED", help="default: the config's seed")
    parser.add_argument("--retry-failed", action="store_true", help="train the runs that failed before again")
    parser.add_argument("--keep-checkpoints", action="store_true", help="a finished run otherwise keeps only its model")
    array = parser.add_argument_group("array jobs")
    array.add_argument("--index", type=int, help="this job's index, from 0")
    array.add_argument("--count", type=int, help="the number of jobs")
    search = parser.add_argument_group("Algorithm 1")
    search.add_argument("--samples", type=int, default=16, help="random configurations (default: %(default)s)")
    search.add_argument("--search-seed", type=int, default=0, help="the seed that samples them")
    search.add_argument("--no-refine", action="store_true", help="stop after the random configurations")
    search.add_argument(
        "--min-gain",
        type=float,
        default=0.001,
        help="validation accuracy that a change must add (default: %(default)s)",
    )
    return parser


if __name__ == "__main__":
    cli.run_command(main)
