"""Distraction, nods, yawns and escalation, on measurements with no video."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_flax.core.errors import UserError
from swin_flax.realtime.policy.alert_policy import AlertPolicy
from swin_flax.realtime.records import CLOSURE_GRADES, Measurement
from swin_flax.realtime.settings import MonitorSettings

NEUTRAL_YAW, NEUTRAL_PITCH = -30.0, 12.0
ROAD = {"eyes": (0.0, 0.0), "yaw": NEUTRAL_YAW, "pitch": NEUTRAL_PITCH, "roll": 0.0, "mouth_opening": 0.05}
ASIDE = ROAD | {"yaw": NEUTRAL_YAW + 40}
DOWN = ROAD | {"pitch": NEUTRAL_PITCH - 30}
CLOSED = ROAD | {"eyes": (1.0, 1.0)}
DOWN_CLOSED = DOWN | {"eyes": (1.0, 1.0)}
YAWN = ROAD | {"mouth_opening": 0.6, "pitch": NEUTRAL_PITCH + 30}
YAWN_CLOSED = YAWN | {"eyes": (1.0, 1.0)}
LOST = {"has_face": False}
NO_FRAME = {"has_face": False, "has_frame": False}
FROZEN = ROAD | {"is_repeat": True}


def run_policy(segments, fps=10, auxiliary_names=(), **thresholds):
    """`segments` is a list of (fields of Measurement, seconds). Returns the results, the events and the summary."""
    policy, others = AlertPolicy(MonitorSettings(**thresholds), auxiliary_names), dict.fromkeys(auxiliary_names, 0.0)
    frames = [fields for fields, seconds in segments for _ in range(round(seconds * fps))]
    results = [policy.update(Measurement(index / fps, others=others, **fields)) for index, fields in enumerate(frames)]
    return results, [event for result in results for event in result.events] + policy.finish(), policy.build_summary()


def find_events(segments, *types, **options):
    return [event for event in run_policy(segments, **options)[1] if event.type in types]


def find_alerts(segments, **options):
    alerts = find_events(segments, "alert", **options)
    return [(alert.details["cause"], alert.details["level"], round(alert.raised_at, 1)) for alert in alerts]


@pytest.mark.parametrize("fps", [5, 30])
@pytest.mark.parametrize("glance", [ASIDE, DOWN])
def test_distraction_detector_reports_long_glance_from_neutral_pose(glance, fps):
    _, (warning, _, distraction), summary = run_policy([(ROAD, 5), (glance, 5), (ROAD, 5)], fps)
    assert (warning.details, warning.raised_at) == ({"cause": "distraction"}, 8)
    assert (distraction.start, distraction.end, distraction.details) == (5, 10, {"kind": "long"})
    assert (summary["neutral_yaw"], summary["neutral_pitch"]) == (NEUTRAL_YAW, NEUTRAL_PITCH)
    assert (summary["looking_away_seconds"], summary["events"]["distraction"]) == (5, 1)


@pytest.mark.parametrize("glance", [ASIDE, DOWN])
def test_distraction_detector_ignores_mirror_checks(glance):
    assert not run_policy([(ROAD, 4.5), (glance, 1.5)] * 20 + [(ROAD, 1)])[1]


def test_distraction_detector_sums_short_glances():
    (event,) = find_events([(ROAD, 10), *[(ASIDE, 1.5), (ROAD, 1)] * 8, (ROAD, 30)], "distraction")
    assert (event.start, event.end, event.details) == (10, 29, {"kind": "repeated"})


def test_distraction_detector_continues_while_turned_face_is_lost():
    (event,) = find_events([(ROAD, 5), (ASIDE, 0.3), (LOST, 4), (ROAD, 3)], "distraction")
    assert (event.start, event.end) == (5, 9.3)
    assert not find_events([(ROAD, 5), (LOST, 4), (ASIDE, 0.3), (NO_FRAME, 5), (ROAD, 3)], "distraction")


def test_neutral_pose_recovers_from_wrong_start_and_moved_camera():
    assert not run_policy([(ASIDE, 1.2), (ROAD, 20)])[1]
    results, _, _ = run_policy([(ROAD, 200), (ASIDE, 100)], fps=5)
    assert results[5 * 240].alert_level == 3
    assert (results[-1].neutral_yaw, results[-1].alert_level) == (ASIDE["yaw"], 0)


@pytest.mark.parametrize(
    ("dip", "seconds", "expected_count"),
    [
        (DOWN_CLOSED, 2, 1),
        (DOWN, 0.6, 1),
        (DOWN, 1.5, 0),
        (DOWN, 0.1, 0),
        (DOWN_CLOSED, 6, 0),
        (CLOSED, 2, 0),
        (CLOSED | {"pitch": NEUTRAL_PITCH - 22}, 0.6, 1),
        (ROAD | {"pitch": NEUTRAL_PITCH - 22}, 0.6, 0),
    ],
)
def test_nod_detector_needs_drop_and_return(dip, seconds, expected_count):
    events = find_events([(ROAD, 5), (dip, seconds), (ROAD, 3)], "nod", "distraction")
    assert [(event.type, event.start, event.end) for event in events] == [("nod", 5, 5 + seconds)] * expected_count


def test_nod_detector_accepts_lost_face_and_rejects_turned_head():
    assert find_events([(ROAD, 5), (DOWN, 0.2), (LOST, 1), (ROAD, 1)], "nod")
    assert not find_events([(ROAD, 5), (DOWN | {"yaw": ASIDE["yaw"]}, 0.6), (ROAD, 1)], "nod")


def test_yawn_survives_lost_face_and_shallow_dip_and_is_no_distraction():
    events = find_events(
        [
            (ROAD, 5),
            (YAWN, 0.6),
            (YAWN | {"mouth_opening": 0.26}, 0.3),
            (YAWN, 0.6),
            (LOST, 0.3),
            (YAWN, 3.2),
            (ROAD, 3),
        ],
        "yawn",
        "distraction",
        "nod",
    )
    assert [(event.type, event.start, event.end) for event in events] == [("yawn", 5, 10)]


@pytest.mark.parametrize(("open_seconds", "closed_seconds"), [(0.2, 0.1), (1.5, 0.2)])
def test_yawn_ignores_speech_and_laughter(open_seconds, closed_seconds):
    wide, narrow = ROAD | {"mouth_opening": 0.5}, ROAD | {"mouth_opening": 0.2}
    assert not run_policy([(wide, open_seconds), (narrow, closed_seconds)] * 10)[1]


@pytest.mark.parametrize(
    ("yawn_seconds", "further_seconds", "expected_grade", "is_marked"),
    [(4, 0, "microsleep", True), (2.2, 3, "sleep", False), (7, 0, "unresponsive", True)],
)
def test_closure_in_yawn_keeps_alarm_and_is_not_sleep(yawn_seconds, further_seconds, expected_grade, is_marked):
    segments = [(ROAD, 5), (YAWN_CLOSED, yawn_seconds), (CLOSED, further_seconds), (ROAD, 1)]
    alarm, closure = find_events(segments, "alarm", *CLOSURE_GRADES)
    assert (alarm.raised_at, closure.type, "during_yawn" in closure.details) == (6, expected_grade, is_marked)


def test_auxiliary_model_replaces_event_of_same_name():
    segments = [(ROAD, 5), (YAWN, 3), (ASIDE, 4), (ROAD, 1), (DOWN, 0.5), (ROAD, 3)]
    types = ("yawn", "nod", "distraction")
    assert len(find_events(segments, *types)) == 3
    assert not find_events(segments, *types, "warning", auxiliary_names=types)


@pytest.mark.parametrize(
    ("fields", "cause", "delays"),
    [
        (CLOSED, "closure", (1, 3, 6)),
        (ASIDE, "distraction", (3, 8, 13)),
        (LOST, "face_lost", (3, 13, 23)),
        (NO_FRAME, "source_lost", (3, 13, 23)),
        (FROZEN, "source_frozen", (5, 15, 25)),
    ],
)
def test_escalator_raises_three_levels(fields, cause, delays):
    expected = [(cause, level, 20 + delay) for level, delay in enumerate(delays, 1)]
    assert find_alerts([(ROAD, 20), (fields, 30), (ROAD, 1)]) == expected


def test_escalator_recovers_gradually_and_silently():
    results, _, summary = run_policy([(ROAD, 20), (ASIDE, 14), (ROAD, 20)])
    assert [(result.alert_level, result.alert_cause) for result in results[335::50]] == [
        (3, "distraction"),
        *[(level, None) for level in (3, 2, 1, 0)],
    ]
    assert summary["highest_alert_level"] == 3


@pytest.mark.parametrize(("pause_seconds", "expected_levels"), [(3, [1, 1, 2]), (10, [1, 1])])
def test_escalator_accumulates_repeated_closures(pause_seconds, expected_levels):
    alerts = find_alerts([(CLOSED, 2.5), (ROAD, pause_seconds)] * 2)
    assert [level for _, level, _ in alerts] == expected_levels


def test_settings_reject_glance_total_above_window():
    with pytest.raises(UserError, match="glance_total_seconds=40"):
        MonitorSettings(glance_total_seconds=40)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([ROAD, ASIDE, DOWN, CLOSED, DOWN_CLOSED, YAWN, YAWN_CLOSED, LOST, NO_FRAME, FROZEN]),
            st.sampled_from([0.2, 0.6, 2, 7]),
        ),
        max_size=14,
    )
)
def test_policy_keeps_alerts_and_intervals_consistent(segments):
    results, events, _ = run_policy([(ROAD, 4), *segments], fps=5)
    assert all(result.alarm == (result.alert_cause == "closure") for result in results)
    assert all(result.alert_level in ((1, 2, 3) if result.alert_cause else (0, 1, 2, 3)) for result in results)
    assert all(event.start <= (event.raised_at if event.end is None else event.end) for event in events)
    for event_type in ("yawn", "nod", "distraction"):
        times = [time for event in events if event.type == event_type for time in (event.start, event.end)]
        assert (np.diff(times) >= 0).all()
