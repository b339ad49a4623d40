"""One run of `evaluate --events`: reads the inputs, scores them and writes the output directory."""

import argparse
import dataclasses
import textwrap
from pathlib import Path
from typing import Any

from etils import epath

from input_pipeline.annotations.reader import read_annotations
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_atomically, write_json
from swin_flax.evaluation import outputs
from swin_flax.evaluation.intervals import CONFIDENCE_LEVEL
from swin_flax.evaluation.predictions import PREDICTIONS_FILE
from swin_flax.evaluation.tables import TEXT_WIDTH, ResultTable, format_summary, write_tables
from swin_flax.events import tables
from swin_flax.events.flags import SMOOTHING_FLAGS
from swin_flax.events.monitor_events import read_monitor_study
from swin_flax.events.prediction_events import read_prediction_study
from swin_flax.events.report import render_event_report
from swin_flax.events.scoring import EventEvaluation, GroupScore, evaluate_study
from swin_flax.events.smoothing import SmoothingRule
from swin_flax.events.study import Study, build_group_columns, resolve_label_types

FORMAT_VERSION = 1
_LABELS_PER_TERMINAL_TABLE = 3


def evaluate_events(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> str:
    """Returns the terminal summary. `parser` has the flags' defaults."""
    study = _read_study(flags, parser)
    annotations = [recording.annotation for recording in study.recordings]
    columns, notices = build_group_columns(annotations, flags.subject_pattern, flags.subjects)
    study = dataclasses.replace(study, notices=[*study.notices, *notices])
    evaluation = evaluate_study(study, resolve_label_types(study, flags.match), columns, flags.min_iou)
    directory = epath.Path(flags.output)
    _write_results(directory, evaluation)
    description = textwrap.fill(tables.format_description(evaluation), TEXT_WIDTH)
    label_tables = _format_label_tables(tables.build_label_table(evaluation))
    return format_summary(evaluation.notices, description, *label_tables, f"Report: {directory / outputs.REPORT_FILE}")


def _read_study(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> Study:
    path = epath.Path(flags.predictions or flags.events)
    if not path.exists():
        raise UserError(f"There is no file or directory at {path}. Give `monitor --output`, or a predictions table.")
    annotations = read_annotations(flags.annotations, flags.tier)
    path = path / PREDICTIONS_FILE if path.is_dir() and (path / PREDICTIONS_FILE).exists() else path
    if path.suffix == ".jsonl" and not path.is_dir():
        raise UserError(f"{path} does not name its video. Give --events the directory that `monitor --output` wrote.")
    if not path.is_dir():
        rule = SmoothingRule(**{name: getattr(flags, name) for name in SMOOTHING_FLAGS})
        return read_prediction_study(path, annotations, rule, flags.positive)
    for name in (name for name in (*SMOOTHING_FLAGS, "positive") if getattr(flags, name) != parser.get_default(name)):
        flag = f"--{name.replace('_', '-')}"
        raise UserError(
            f"{flag} applies to per-frame predictions. `monitor --replay` changes the monitor's thresholds."
        )
    return read_monitor_study(Path(path), annotations)


def _write_results(directory: epath.Path, evaluation: EventEvaluation) -> None:
    group_tables = tables.build_group_tables(evaluation)
    *event_tables, recording_table = tables.build_event_tables(evaluation)
    all_tables = [tables.build_label_table(evaluation), tables.build_curve_table(evaluation), recording_table]
    all_tables += group_tables
    report_html = render_event_report(evaluation, group_tables, event_tables)
    with outputs.open_output_directory(
        directory, outputs.METRICS_FILE, [outputs.REPORT_FILE, outputs.TABLES_DIRECTORY]
    ):
        previous = outputs.read_index(directory / outputs.METRICS_FILE)
        if previous and "events" not in previous:
            raise UserError(f"{directory} holds a frame-level evaluation. Choose another --output.")
        write_atomically(directory / outputs.REPORT_FILE, report_html)
        names = write_tables(directory / outputs.TABLES_DIRECTORY, all_tables, evaluation.notices)
        for table in event_tables:  # These lists are too long for LaTeX.
            names.append(f"{table.name}.csv")
            table.write_csv(directory / outputs.TABLES_DIRECTORY / names[-1])
        files = [outputs.METRICS_FILE, outputs.REPORT_FILE, *(f"{outputs.TABLES_DIRECTORY}/{name}" for name in names)]
        outputs.remove_stale_files(directory, set(previous.get("files", ())) - set(files))
        write_json(directory / outputs.METRICS_FILE, serialize_evaluation(evaluation) | {"files": files})


def serialize_evaluation(evaluation: EventEvaluation) -> dict[str, Any]:
    """Returns the content of metrics.json."""
    return {
        "format_version": FORMAT_VERSION,
        "notices": outputs.serialize_notices(evaluation.notices),
        "min_iou": evaluation.min_iou,
        "interval_level": CONFIDENCE_LEVEL,
        "settings": evaluation.study.settings,
        "label_types": evaluation.label_types,
        "unannotated_recordings": len(evaluation.study.unannotated_paths),
        "unannotated_paths": evaluation.study.unannotated_paths,
        **_serialize_group(evaluation.overall),
        "groups": {
            name: {value: _serialize_group(score) for value, score in scores.items()}
            for name, scores in evaluation.groups.items()
        },
        "thresholds": {
            label: [
                {"threshold": threshold, "recall": recall.value, "false_alarms_per_hour": rate.value}
                for threshold, recall, rate in points
            ]
            for label, points in evaluation.curves.items()
        },
    }


def _serialize_group(score: GroupScore) -> dict[str, Any]:
    events = {
        label: counts | outputs.serialize_estimates(estimates) for label, (counts, estimates) in score.labels.items()
    }
    return {
        "recordings": score.recording_count,
        "subjects": score.subject_count,
        "hours": score.hours,
        "events": events,
    }


def _format_label_tables(table: ResultTable) -> list[str]:
    """Transposes `table`, whose rows are too wide for a terminal."""
    texts = []
    for start in range(0, len(table.rows), _LABELS_PER_TERMINAL_TABLE):
        header, *rows = zip(table.header, *table.rows[start : start + _LABELS_PER_TERMINAL_TABLE], strict=True)
        texts.append(ResultTable(table.name, table.title, header, rows).to_text())
    return texts
