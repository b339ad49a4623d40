import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_flax.core.errors import UserError
from swin_flax.realtime.policy.alert_policy import AlertPolicy
from swin_flax.realtime.policy.filters import EyeStateFilter
from swin_flax.realtime.records import CLOSURE_GRADES, Measurement
from swin_flax.realtime.settings import MonitorSettings

MEASUREMENT_FIELDS = {
    "open": {"eyes": (0.0, 0.0)},
    "closed": {"eyes": (1.0, 1.0)},
    "unknown": {"eyes": (0.5, 0.5)},
    "lost": {"has_face": False},
    "no_frame": {"has_frame": False, "has_face": False},
    "repeated_open": {"eyes": (0.0, 0.0), "is_repeat": True},
    "repeated_closed": {"eyes": (1.0, 1.0), "is_repeat": True},
    "ambiguous": {"eyes": (0.0, 0.0), "is_driver_ambiguous": True},
}


def make_measurement(time, state):
    return Measurement(time, **MEASUREMENT_FIELDS[state])


def generate_measurements(segments, fps=30, jitter=0.0):
    """`segments` is a list of (key of MEASUREMENT_FIELDS, seconds)."""
    ends = np.cumsum([seconds for _, seconds in segments])
    frames = np.arange(round(ends[-1] * fps))
    for time in ((frames + np.random.default_rng(0).uniform(0, jitter, len(frames))) / fps).tolist():
        yield make_measurement(time, segments[min(np.searchsorted(ends, time + 1e-9), len(segments) - 1)][0])


def run_policy(segments, fps=30, jitter=0.0, **thresholds):
    """Returns the events, and the times of the frames with the alarm on."""
    policy = AlertPolicy(MonitorSettings(**thresholds))
    results = list(map(policy.update, generate_measurements(segments, fps, jitter)))
    events = [event for result in results for event in result.events] + policy.finish()
    return events, [result.time for result in results if result.alarm]


def filter_events(events, *types):
    return [event for event in events if event.type in types]


@pytest.mark.parametrize("jitter", [0, 0.9])
@pytest.mark.parametrize("fps", [5, 15, 30, 60])
@pytest.mark.parametrize(
    ("duration", "grade"), [(0.4, "blink"), (1.6, "microsleep"), (4, "sleep"), (7, "unresponsive")]
)
def test_closure_detector_emits_highest_grade_at_any_frame_rate(duration, grade, fps, jitter):
    events, _ = run_policy([("open", 2), ("closed", duration), ("open", 2)], fps, jitter)
    (closure,) = filter_events(events, *CLOSURE_GRADES)
    assert closure.type == grade
    assert (closure.start, closure.end) == pytest.approx((2, 2 + duration), abs=(jitter + 1e-3) / fps)
    alarms = filter_events(events, "alarm")
    assert len(alarms) == (grade != "blink")
    for alarm in alarms:
        assert (alarm.start, alarm.end) == (closure.start, None)
        assert 1 - 1e-6 <= alarm.raised_at - alarm.start <= 1 + (2 * jitter + 1e-3) / fps


def test_closure_detector_ignores_single_open_frame():
    events, _ = run_policy(
        [("closed", 0.6), ("open", 1 / 30), ("closed", 1), ("open", 0.1), ("closed", 1.5), ("open", 1)]
    )
    assert [event.type for event in events] == ["alarm", "alert", "alert", "sleep"]


def test_closure_detector_extends_only_after_sustained_reclosure():
    for reclosed_seconds, end in ((0.2, 2.0), (0.5, 2.7)):
        events, _ = run_policy([("closed", 2), ("unknown", 0.2), ("closed", reclosed_seconds), ("open", 1)])
        assert events[-1].end == pytest.approx(end)


def test_closure_detector_requires_longer_reclosure_after_longer_gap():
    for reclosed_seconds, end in ((0.4, 2.0), (1.2, 4.7)):
        events, alarm_times = run_policy([("closed", 2), ("unknown", 1.5), ("closed", reclosed_seconds), ("open", 1)])
        assert events[-1].end == pytest.approx(end)
        assert np.diff(alarm_times).max() < 0.04
        assert alarm_times[-1] > 3.5 + reclosed_seconds


def test_closure_detector_holds_alarm_through_trailing_blink():
    events, alarm_times = run_policy([("closed", 2.9), ("open", 0.1), ("closed", 0.1), ("open", 1)])
    assert (events[-1].type, events[-1].end) == ("microsleep", pytest.approx(2.9))
    assert alarm_times[-1] == pytest.approx(3.33, abs=0.01)


@pytest.mark.parametrize("gap_state", ["open", "unknown"])
def test_closure_detector_separates_rapid_blinks(gap_state):
    events, alarm_times = run_policy([("closed", 0.2), (gap_state, 0.2)] * 10)
    assert not alarm_times
    assert gap_state == "unknown" or len(filter_events(events, "blink")) == 10


@pytest.mark.parametrize("gap_state", ["lost", "unknown"])
def test_policy_holds_alarm_through_unknown_state(gap_state):
    events, alarm_times = run_policy([("closed", 1.5), (gap_state, 5), ("open", 1)])
    (closure,) = filter_events(events, *CLOSURE_GRADES)
    assert (closure.type, closure.end) == ("unresponsive", pytest.approx(6.5))
    assert closure.details["seen_closed"] == pytest.approx(1.5)
    assert np.diff(alarm_times).max() < 0.04
    assert 6.5 <= alarm_times[-1] < 6.8
    assert len(filter_events(events, "alarm")) == 1
    (interval,) = filter_events(events, "face_lost" if gap_state == "lost" else "eyes_hidden")
    assert (interval.start, interval.end) == pytest.approx((1.5, 6.5))


def test_policy_alarms_on_head_drop_but_not_on_glance():
    assert run_policy([("closed", 0.6), ("lost", 2), ("open", 1)])[1][0] == pytest.approx(1)
    events, alarm_times = run_policy([("closed", 0.2), ("lost", 2), ("open", 1)])
    assert not alarm_times
    assert filter_events(events, "blink")[0].end == pytest.approx(0.2)


def test_policy_warns_at_face_lost_onset():
    (warning, _, interval), _ = run_policy([("open", 1), ("lost", 9)])
    assert warning.to_json() == {"type": "warning", "start": 1, "end": None, "raised_at": 1.5, "cause": "face_lost"}
    assert (interval.type, interval.end) == ("face_lost", pytest.approx(10, abs=0.04))


def test_policy_counts_frame_gap_as_unknown():
    policy = AlertPolicy(MonitorSettings())
    events = [event for time in (0, 0.1, 5, 5.1) for event in policy.update(make_measurement(time, "closed")).events]
    assert not filter_events(events, "alarm")
    assert policy.build_summary()["seconds"]["unknown"] == pytest.approx(4.9)
    assert [(event.start, event.end) for event in filter_events(events, "source_lost")] == [(0.1, 5)]


def test_perclos_excludes_unknown_time_and_expires_old_frames():
    policy = AlertPolicy(MonitorSettings())
    states = ["closed"] * 300 + (["closed"] * 1 + ["open"] * 4 + ["unknown"] * 5) * 60 + ["open"]
    results = [policy.update(make_measurement(index / 10, state)) for index, state in enumerate(states)]
    events = [event for result in results for event in result.events]
    assert results[-1].perclos == pytest.approx(0.2, abs=0.005)
    assert [event.details["cause"] for event in filter_events(events, "warning")] == ["perclos"]
    assert not filter_events(run_policy([("closed", 0.5), ("open", 70)], fps=10)[0], "warning", "perclos")


def test_paper_rule_counts_frames():
    segments = [("open", 1), ("closed", 1), ("open", 0.3), ("lost", 1), ("closed", 1), ("open", 3)]
    events, alarm_times = run_policy(segments, fps=10, rule="paper")
    (alarm,) = filter_events(events, "alarm")
    assert (alarm.start, alarm.raised_at) == pytest.approx((1, 4))  # 10 - 3 + 8 = 15.
    assert alarm_times[-1] == pytest.approx(4.4)


def test_policy_applies_custom_thresholds():
    events, alarm_times = run_policy([("closed", 0.9), ("open", 1)], microsleep_seconds=0.5, sleep_seconds=0.8)
    assert (alarm_times[0], events[-1].type) == (pytest.approx(0.5), "sleep")


@pytest.mark.parametrize(
    "overrides",
    [{"sleep_seconds": 0.5}, {"closed_above": 70}, {"open_below": 0.9}, {"rule": "x"}, {"perclos_seconds": np.nan}],
)
def test_settings_reject_invalid_values(overrides):
    with pytest.raises(UserError, match=next(iter(overrides))):
        MonitorSettings(**overrides)


@pytest.mark.parametrize(
    ("eyes", "state"),
    [
        ((0.9, 0.9), "closed"),
        ((0.99, 0.1), "open"),
        ((0.9, None), "closed"),
        ((0.5, 0.5), "unknown"),
        ((None, None), "unknown"),
        ((np.nan, np.nan), "unknown"),
    ],
)
def test_eye_state_filter_requires_all_visible_eyes_closed(eyes, state):
    assert EyeStateFilter(MonitorSettings()).update(eyes, 0) == state


def run_eye_filter(segments):
    """`segments` is a list of (eye probabilities, frame count) at 10 fps. Returns each segment's last state."""
    eye_filter, times = EyeStateFilter(MonitorSettings()), itertools.count(0, 0.1)
    return [[eye_filter.update(eyes, next(times)) for _ in range(count)][-1] for eyes, count in segments]


def test_eye_state_filter_continues_closure_with_one_uncertain_eye():
    segments = [((0.8, 0.6), 1), ((0.8, 0.8), 1), ((0.8, 0.6), 1), ((0.95, 0.4), 1), ((0.95, 0.6), 1)]
    assert run_eye_filter(segments) == ["unknown", "closed", "closed", "unknown", "closed"]


@pytest.mark.parametrize("order", [1, -1])
def test_eye_state_filter_uses_visible_eye_when_other_is_occluded(order):
    segments = [((0.45, 0.05), 12), ((0.45, 0.8), 1), ((0.2, 0.8), 1), ((0.45, 0.8), 5), ((0.2, 0.8), 4)]
    states = run_eye_filter([(eyes[::order], count) for eyes, count in segments])
    assert states == ["open", "closed", "closed", "closed", "open"]


def test_eye_state_filter_ignores_brief_open_prediction_when_both_eyes_are_occluded():
    assert run_eye_filter([((0.5, 0.5), 12), ((0.5, 0.2), 2), ((0.1, 0.1), 1)]) == ["unknown", "unknown", "open"]


@pytest.mark.parametrize(("fps", "gap_frames"), [(30, 1), (30, 3), (10, 1)])
@pytest.mark.parametrize("gap_state", ["unknown", "lost"])
def test_closure_detector_keeps_blink_whole_across_unknown_frames(gap_state, fps, gap_frames):
    events, _ = run_policy([("closed", 0.1), (gap_state, gap_frames / fps), ("closed", 0.1), ("open", 1)], fps)
    assert [(event.type, event.start, event.end) for event in events] == [
        ("blink", 0, pytest.approx(0.2 + gap_frames / fps))
    ]


def collect_results(segments, **thresholds):
    policy = AlertPolicy(MonitorSettings(**thresholds))
    return policy, list(map(policy.update, generate_measurements(segments, fps=10)))


def test_policy_counts_frozen_picture_as_unknown_from_its_start():
    policy, results = collect_results([("closed", 0.5), ("open", 1.5), ("repeated_open", 8), ("open", 1.1)])
    warning, _, frozen = (event for result in results for event in result.events if event.type != "blink")
    assert (warning.details["cause"], warning.start, warning.raised_at) == ("source_frozen", 2, 7)
    assert (frozen.type, frozen.start, frozen.end) == ("source_frozen", 2, 10)
    assert policy.build_summary()["seconds"] == {"total": 11, "open": 2.5, "closed": 0.5, "unknown": 8}
    assert results[-1].perclos == pytest.approx(0.5 / 3)
    assert {(result.state, result.is_unobserved) for result in results[70:100]} == {("unknown", True)}


def test_policy_accepts_short_repetition():
    events, _ = run_policy([("repeated_open", 4.9), ("open", 0.1), ("repeated_open", 4.9)])
    assert not events


@pytest.mark.parametrize("rule", ["seconds", "paper"])
@pytest.mark.parametrize("repeated_state", ["repeated_closed", "repeated_open"])
def test_policy_keeps_alarm_on_frozen_picture(repeated_state, rule):
    policy, results = collect_results([("closed", 2), (repeated_state, 10), ("open", 8)], rule=rule)
    assert all(result.alarm for result in results[70:120])
    assert not results[-1].alarm
    assert policy.build_summary()["events"]["alarm"] == 1


@pytest.mark.parametrize(
    "segments",
    [[("lost", 4)], [("unknown", 4)], [("no_frame", 4)], [("unknown", 1.6), ("lost", 0.4)] * 2],
    ids=["face lost", "eyes hidden", "source lost", "alternating"],
)
def test_policy_reports_unobserved_driver_for_every_cause(segments):
    _, results = collect_results([("open", 0.7), ("closed", 0.3), *segments, ("open", 1)])
    unobserved = [result for result in results if result.is_unobserved]
    assert (unobserved[0].time, unobserved[-1].time) == pytest.approx((4, 5.1))
    assert unobserved[0].conditions


def test_policy_warns_of_ambiguous_driver():
    (warning, interval), _ = run_policy([("open", 1), ("ambiguous", 2), ("open", 1)])
    assert (warning.details["cause"], warning.raised_at) == ("driver_ambiguous", 1)
    assert (interval.type, interval.end) == ("driver_ambiguous", 3)


def test_policy_rejects_stopped_clock():
    policy = AlertPolicy(MonitorSettings())
    for _ in range(100):
        policy.update(make_measurement(0.0, "closed"))
    with pytest.raises(UserError, match="100 frames have time=0"):
        policy.update(make_measurement(0.0, "closed"))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from(["open", "closed", "closed", "unknown", "lost"]), st.floats(0.03, 2.5)), max_size=12
    ),
    st.sampled_from([5, 12, 30]),
)
def test_policy_invariants_hold_for_any_sequence(segments, fps):
    segments = [("open", 0.2), *segments]
    events, alarm_times = run_policy(segments, fps)
    closures = filter_events(events, *CLOSURE_GRADES)
    assert all(first.end <= second.start + 1e-6 for first, second in itertools.pairwise(closures))
    assert [alarm.start for alarm in filter_events(events, "alarm")] == [
        each.start for each in closures if each.type != "blink"
    ]
    for closure in filter_events(events, *CLOSURE_GRADES[1:]):
        assert CLOSURE_GRADES.index(closure.type) == sum(
            closure.end - closure.start >= limit - 1e-6 for limit in (1, 3, 6)
        )
    start = 0
    for state, seconds in segments:
        if state == "closed" and seconds > 1 + 3 / fps:
            assert any(start <= time <= start + 1 + 2 / fps for time in alarm_times)
        start += seconds


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(list(MEASUREMENT_FIELDS)), st.floats(0, 1.5), st.integers(1, 12)), max_size=8)
)
def test_policy_accounts_for_all_time_and_ends_every_warning(segments):
    policy, time, events = AlertPolicy(MonitorSettings()), 0.0, []
    policy.update(make_measurement(time, "open"))
    for state, interval, frame_count in segments:
        for _ in range(frame_count):
            events += policy.update(make_measurement(time := time + interval, state)).events
    events += policy.finish()
    seconds = policy.build_summary()["seconds"]
    assert seconds["total"] == pytest.approx(time, abs=1e-3)
    assert min(seconds.values()) >= 0
    warnings = [(event.details["cause"], event.start) for event in filter_events(events, "warning")]
    intervals = [(event.type, event.start) for event in events if event.end is not None]
    assert sorted(warnings) == sorted(entry for entry in intervals if entry[0] not in CLOSURE_GRADES)
