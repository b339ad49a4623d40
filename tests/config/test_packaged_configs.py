import collections
import functools
import json

import pytest

from swin_flax.config.experiments import list_packaged_configs, load_experiment
from swin_flax.config.settings import build_architecture, flatten_config, is_temporal, resolve_config
from swin_flax.training.dry_run import build_abstract_steps, trace_step
from swin_flax.training.sharding import ShardingStrategy
from swin_flax.training.state import Network

# These reach the step as numbers or not at all.
UNTRACED = ("data.dir", "data.augmentation", "data.shuffle", "train.", "model.pretrained", "optimizer.learning_rate")


def build_all_configs(name):
    experiment = load_experiment(name)
    return [experiment.build_config(row) for row in ({}, *experiment.rows.values())]


@functools.cache
def trace_loss(settings):
    steps = build_abstract_steps(resolve_config(json.loads(settings)), ShardingStrategy("data"))
    return trace_step(steps).out_info[1]["loss"]


def trace_config(config, changes=None):
    settings = {key: value for key, value in flatten_config(config).items() if not key.startswith(UNTRACED)}
    if is_temporal(config):  # It refuses the defaults of these two.
        settings |= {"data.augmentation": "none", "model.pretrained": False}
    return trace_loss(json.dumps(settings | (changes or {}), sort_keys=True))


@pytest.mark.parametrize("name", list_packaged_configs())
def test_packaged_rows_trace_with_small_backbone(name):
    for config in build_all_configs(name):
        total, trainable = Network(build_architecture(config, 2), "float32", config.model.freeze).count_parameters()
        assert (trainable < total) == bool(config.model.freeze)
        freeze = config.model.freeze if config.model.freeze in (0, "all") else 1
        small = {"model.backbone": "swin_test", "model.freeze": freeze, "model.image_size": 16}
        assert trace_config(config, small).shape == ()


@pytest.mark.slow
@pytest.mark.parametrize("name", list_packaged_configs())
def test_packaged_rows_trace_at_full_size(name):
    for config in build_all_configs(name):
        assert trace_config(config).shape == ()


def test_paper_configs_have_every_row():
    tables = collections.Counter(row.partition("_")[0] for row in load_experiment("paper1").rows)
    assert tables == {"table3": 16, "table4": 16, "table5": 18, "table6": 39}
    assert len(load_experiment("paper2").rows) == 9 * 3
    assert len(load_experiment("paper2:cew_*").rows) == 9


@pytest.mark.parametrize(
    ("row", "name"), [("table5_swin_2s_tuned_film", "swt_dd_2s"), ("table5_swin_3s_tuned_film", "swt_dd_3s")]
)
def test_swt_dd_configs_equal_best_rows_of_table_5(row, name):
    assert flatten_config(load_experiment(f"paper1:{row}").build_config()) == flatten_config(
        load_experiment(name).build_config()
    )


@pytest.mark.parametrize(
    ("run", "millions"),
    [
        ("s8", 55.43),
        ("s14", 55.34),
        ("s15", 55.44),
        ("s18", 55.83),
        ("s27", 56.23),
        ("s32", 55.44),
        ("s38", 58.0),
    ],
)
def test_table_6_rows_match_published_parameter_counts(run, millions):
    total, _ = Network(
        build_architecture(load_experiment(f"paper1:table6_{run}").build_config(), 2), "float32"
    ).count_parameters()
    assert round(total / 1e6, 2) == millions
