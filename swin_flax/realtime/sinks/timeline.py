"""Plots a whole recording, in constant memory."""

import collections
import io
from typing import TYPE_CHECKING, Any

import numpy as np

from swin_flax.realtime.records import CLOSURE_GRADES, SOURCE_FAULTS, Event, FrameResult
from swin_flax.realtime.settings import MonitorSettings
from swin_flax.realtime.sinks.overlay import ALARM_COLOR, ALERT_COLORS, STATE_COLORS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BIN_COUNT = 2048
_LEGEND_STYLE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "fontsize": 9}
_LIMIT_STYLE: dict[str, Any] = {"color": np.divide(ALARM_COLOR, 255), "linestyle": ":", "linewidth": 1.2}
_ROAD_STYLE: dict[str, Any] = {"color": np.divide(STATE_COLORS["open"], 255), "alpha": 0.18, "linewidth": 0}
_ROW_ORDER = ("alarm", *CLOSURE_GRADES, "perclos", "yawn", "nod", "distraction")
_ROW_COLORS = {"alarm": ALARM_COLOR, **dict.fromkeys(CLOSURE_GRADES, STATE_COLORS["closed"])}
_ROW_COLORS |= dict.fromkeys(("yawn", "nod", "distraction"), (0, 114, 178))
_EMPTY_BIN = np.array([[0.0], [0.0], [np.inf], [-np.inf]])  # Sum, count, minimum and maximum.

_Key = tuple[str, str]  # A panel, and a series in it.


class Timeline:
    """Reduces each series to bins of time. When the recording exceeds their range, adjacent bins are merged.

    A bin keeps its extremes, so that one yawn or glance stays visible in a recording of hours.
    """

    def __init__(self, settings: MonitorSettings) -> None:
        self._settings = settings
        self._series: dict[_Key, np.ndarray] = collections.defaultdict(lambda: _EMPTY_BIN.repeat(_BIN_COUNT, axis=1))
        self._pending: dict[_Key, list[float]] = collections.defaultdict(list)  # The values of the current bin.
        self._pending["alert", "level"] = [0]  # A recording without frames has these panels too.
        self._pending["alert", "sounding"], self._pending["events", "alarm"] = [0], [0]
        self._event_counts: collections.Counter[str] = collections.Counter()
        self._bin_seconds, self._index, self._end = 1 / 64, 0, 0.0

    def write_result(self, result: FrameResult) -> None:
        """Adds one frame, apart from its events."""
        if int(result.time / self._bin_seconds) != self._index:
            self._flush_bin()
        while result.time >= _BIN_COUNT * self._bin_seconds:
            for bins in self._series.values():
                pairs = bins.reshape(len(bins), -1, 2)
                merged = np.vstack([pairs[:2].sum(axis=-1), pairs[2].min(axis=-1), pairs[3].max(axis=-1)])
                bins[:] = np.hstack([merged, _EMPTY_BIN.repeat(_BIN_COUNT // 2, axis=1)])
            self._bin_seconds *= 2
        self._index, self._end = int(result.time / self._bin_seconds), result.time
        values = {
            ("alert", "level"): result.alert_level,
            ("alert", "sounding"): result.alert_level if result.alert_cause else 0,
            ("events", "alarm"): result.alarm,
            ("eyes", result.state): 1,
            ("perclos", "PERCLOS" if result.is_perclos_ready else "warm-up"): result.perclos,
            ("mouth", "opening"): result.mouth_opening,
            ("yaw", "head"): result.yaw,
            ("yaw", "neutral"): result.neutral_yaw,
            ("pitch", "head"): result.pitch,
            ("pitch", "neutral"): result.neutral_pitch,
            **{("others", name): probability for name, probability in result.others.items()},
        }
        for key, value in values.items():
            if value is not None:
                self._pending[key].append(value)

    def _flush_bin(self) -> None:
        for key, values in self._pending.items():
            cell = self._series[key][:, self._index]
            total, count, minimum, maximum = cell.tolist()
            cell[:] = total + sum(values), count + len(values), min(minimum, *values), max(maximum, *values)
        self._pending.clear()

    def write_events(self, events: list[Event]) -> None:
        for event in events:
            self._event_counts[event.type] += 1
            if event.end is not None and event.type != "blink":
                start, end = (int(time / self._bin_seconds) for time in (event.start, event.end))
                self._series["events", event.type][:, start : max(end, start + 1)] = 1
                if event.type in SOURCE_FAULTS:  # The frames of this interval were absent or stale.
                    self._flush_bin()
                    for (panel, _), bins in self._series.items():
                        if panel in ("eyes", "mouth", "yaw", "pitch"):
                            bins[:, start:end] = _EMPTY_BIN
                    self._series["eyes", "unknown"][:, start:end] = 1

    def render_png(self) -> bytes:
        from matplotlib.figure import Figure

        self._flush_bin()
        state_counts = np.array([self._series["eyes", state][1] for state in STATE_COLORS])
        indices = np.flatnonzero(state_counts.any(axis=0))
        unit, unit_name = (60, "minutes") if self._end > 300 else (1, "seconds")
        times = indices * self._bin_seconds / unit
        # Each series is its mean, minimum and maximum. The alert level holds through a gap, until the next frame.
        panels: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
        held_indices = np.maximum.accumulate(np.where(self._series["events", "alarm"][1, indices] > 0, indices, 0))
        for (panel, name), bins in self._series.items():
            is_held = panel in ("alert", "perclos", "others") or (panel, name) == ("events", "alarm")
            sums, counts, *extremes = bins[:, held_indices if is_held else indices]
            panels[panel][name] = np.where(counts > 0, [sums / counts.clip(1), *extremes], np.nan)
        heights = {"alert": 0.7, "events": 0.27 * len(panels["events"]), "eyes": 0.8, "perclos": 0.9}
        heights |= {panel: 0.9 for panel in ("mouth", "yaw", "pitch", "others") if panel in panels}
        figure = Figure(figsize=(11, 0.7 + 1.1 * sum(heights.values())), layout="constrained")
        axes = figure.subplot_mosaic([[panel] for panel in heights], sharex=True, height_ratios=list(heights.values()))
        colors = np.divide(list(STATE_COLORS.values()), 255)
        fractions = state_counts[:, indices] / state_counts[:, indices].sum(axis=0)
        axes["eyes"].stackplot(times, fractions, labels=list(STATE_COLORS), colors=colors, step="post", linewidth=0)
        axes["eyes"].set(ylabel="Eyes", yticks=[], ylim=(0, 1), xlim=(0, max(self._end, 0.1) / unit))
        _draw_alerts(axes["alert"], times, panels["alert"])
        self._draw_events(axes["events"], times, panels["events"])
        self._draw_fractions(axes, times, panels)
        self._draw_landmark_signals(axes, times, panels)
        for panel in heights.keys() - {"events", "others"}:
            axes[panel].legend(**_LEGEND_STYLE)
        figure.axes[-1].set_xlabel(f"Time in {unit_name}")
        figure.align_ylabels()
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=110)
        return file.getvalue()

    def _draw_events(self, axes: "Axes", times: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        names = [name for name in dict.fromkeys((*_ROW_ORDER, *rows)) if name in rows]
        for row, name in enumerate(names):
            color = np.divide(_ROW_COLORS.get(name, (105, 105, 105)), 255)
            _draw_bars(axes, times, rows[name][2] > 0, row - 0.4, row + 0.4, color)
        labels = [f"{name} ({self._event_counts[name]})" for name in names]
        axes.set_yticks(range(len(names)), labels, parse_math=False)
        axes.set_ylim(len(names) - 0.5, -0.5)

    def _draw_fractions(self, axes: dict[Any, "Axes"], times: np.ndarray, panels: dict[str, dict]) -> None:
        from matplotlib.ticker import PercentFormatter

        for name, (mean, _, _) in panels["perclos"].items():
            color, linestyle = ("black", "-") if name == "PERCLOS" else ("darkgray", "--")
            axes["perclos"].plot(times, mean, label=name, linewidth=1.2, color=color, linestyle=linestyle)
        axes["perclos"].axhline(self._settings.perclos_limit, label="limit", **_LIMIT_STYLE)
        axes["perclos"].set(ylabel="PERCLOS", ylim=(0, None))
        if "PERCLOS" in panels["perclos"]:  # A blink in the first second would otherwise set the scale.
            axes["perclos"].set_ylim(
                0, 1.15 * np.nanmax([self._settings.perclos_limit, *panels["perclos"]["PERCLOS"][0]])
            )
        if "others" in axes:
            lines = [axes["others"].plot(times, mean, linewidth=1.2)[0] for mean, _, _ in panels["others"].values()]
            axes["others"].set(ylabel="Probability", ylim=(0, 1))
            for text in axes["others"].legend(lines, list(panels["others"]), **_LEGEND_STYLE).get_texts():
                text.set_parse_math(False)  # Class names are the user's text.
        for panel in axes.keys() & {"perclos", "others"}:
            axes[panel].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    def _draw_landmark_signals(self, axes: dict[Any, "Axes"], times: np.ndarray, panels: dict[str, dict]) -> None:
        settings = self._settings
        if "mouth" in axes:
            _draw_signal(axes["mouth"], times, panels["mouth"]["opening"], "opening")
            axes["mouth"].axhline(settings.yawn_opening, label="yawn limit", **_LIMIT_STYLE)
            axes["mouth"].set(ylabel="Mouth", ylim=(0, None))
        for panel, limit, label in (
            ("yaw", settings.yaw_limit_degrees, "Yaw (°)\n+ is left"),
            ("pitch", settings.pitch_limit_degrees, "Pitch (°)\n+ is up"),
        ):
            if panel in axes:
                _draw_signal(axes[panel], times, panels[panel]["head"], "head")
                axes[panel].set_ylabel(label)
                if (neutral := panels[panel].get("neutral")) is not None:
                    axes[panel].fill_between(
                        times, neutral[0] - limit, neutral[0] + limit, label="facing road", **_ROAD_STYLE
                    )


def _draw_signal(axes: "Axes", times: np.ndarray, series: np.ndarray, label: str) -> None:
    mean, minimum, maximum = series
    axes.fill_between(times, minimum, maximum, color="darkgray", linewidth=0.6)
    axes.plot(times, mean, color="black", linewidth=1, label=label)


def _draw_bars(axes: "Axes", times: np.ndarray, mask: np.ndarray, bottom: float, top: float, color: np.ndarray) -> None:
    """Each bar extends to the next bin. Its outline keeps an event of 1 s visible in a recording of hours."""
    axes.fill_between(times, bottom, top, where=mask | np.append(False, mask)[:-1], color=color, linewidth=1.5)


def _draw_alerts(axes: "Axes", times: np.ndarray, series: dict[str, np.ndarray]) -> None:
    axes.fill_between(times, series["level"][2], step="post", color="lightgray", label="recovery")
    for level, color in enumerate(np.divide(ALERT_COLORS, 255), 1):
        _draw_bars(axes, times, series["sounding"][2] >= level, level - 1, level, color)
    axes.set(ylabel="Alert", yticks=(1, 2, 3), ylim=(0, 3.2))
