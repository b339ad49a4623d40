"""Trains a model. Run the same command again to continue after an interruption."""

import argparse
import json
from typing import Any

from swin_flax import cli
from swin_flax.config.experiments import list_packaged_configs, load_experiment, split_overrides
from swin_flax.config.values import parse_path
from swin_flax.core.errors import UserError

MAX_SIMULATED_DEVICES = 1024
_EARLY_ARRAY_ADVICE = "a plugin or the config file creates a JAX array at its top level. Use a NumPy array there."


def main(argv: list[str]) -> None:
    overrides, argv = split_overrides(argv)
    args = _build_parser().parse_args(argv)
    if args.devices is not None and not (args.dry_run and 1 <= args.devices <= MAX_SIMULATED_DEVICES):
        raise UserError(
            f"--devices={args.devices} needs --dry-run and a value from 1 to {MAX_SIMULATED_DEVICES}. "
            "Training uses every device."
        )
    experiment = load_experiment(args.config)
    config = experiment.build_config(overrides)
    if args.list_rows:
        print("\n".join(f"{experiment.name}:{row}" for row in experiment.rows) or experiment.name)
    elif experiment.rows and ":" in args.config:
        raise UserError(f"{args.config} is a pattern, and train runs one row. Name it, or use `swin-flax sweep`.")
    elif args.print_config:
        print(json.dumps(config.to_dict(), indent=2))
    elif args.dry_run:
        _run_dry_run(config, args.devices or 1)
    else:
        _train(config, args.workdir or f"runs/{experiment.name}", args)


def _train(config: Any, workdir: str, args: argparse.Namespace) -> None:
    from swin_flax import runtime

    runtime.configure_runtime()
    from swin_flax.training import distributed
    from swin_flax.training.job import train_model

    cluster_flags = args.distributed, args.coordinator, args.num_processes, args.process_id
    if any(flag is not None for flag in cluster_flags):
        try:
            distributed.initialize_distributed(*cluster_flags)
        except RuntimeError as error:
            if "must be called before" not in str(error):
                raise
            raise UserError(f"Cannot join the job: {_EARLY_ARRAY_ADVICE}") from error
    with distributed.exit_on_failure():
        result = train_model(config, workdir, handle_signals=True)
    if distributed.is_primary_host():
        print(f"{result['summary']}\nModel (epoch {result['best_epoch']}): {workdir.rstrip('/')}/model")


def _run_dry_run(config: Any, device_count: int) -> None:
    from swin_flax import runtime

    try:
        runtime.simulate_devices(device_count)
    except RuntimeError as error:
        raise UserError(f"--dry-run cannot simulate devices: {_EARLY_ARRAY_ADVICE}") from error
    from swin_flax.training import dry_run
    from swin_flax.training.sharding import ShardingStrategy

    print(dry_run.format_cost(dry_run.estimate_cost(config, ShardingStrategy(config.compute.layout))))


def _build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser(
        "train",
        __doc__,
        epilog="Override any setting with --config.KEY=VALUE, as in --config.data.dir=data/mrl.",
    )
    names = ", ".join(list_packaged_configs())
    parser.add_argument("--config", required=True, help=f"a .py file, a run's config.json, or one of: {names}")
    parser.add_argument("--workdir", type=parse_path, help="the run's directory, local or gs:// (default: runs/CONFIG)")
    inspection = parser.add_argument_group("instead of training")
    inspection.add_argument("--print-config", action="store_true", help="show every setting")
    inspection.add_argument("--list-rows", action="store_true", help="list the config's rows, for --config NAME:ROW")
    inspection.add_argument("--dry-run", action="store_true", help="show parameters, FLOPs, memory and sharding")
    inspection.add_argument("--devices", type=int, help="the number of devices that --dry-run simulates (default: 1)")
    cluster = parser.add_argument_group("several hosts")
    cluster.add_argument("--distributed", choices=("slurm", "ompi", "tpu"), help="take the next three from a launcher")
    cluster.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    cluster.add_argument("--num-processes", type=int)
    cluster.add_argument("--process-id", type=int)
    return parser


if __name__ == "__main__":
    cli.run_command(main)
