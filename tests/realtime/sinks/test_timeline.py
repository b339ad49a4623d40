import pytest

from input_pipeline.media.images import read_image
from swin_flax.realtime.policy.alert_policy import AlertPolicy
from swin_flax.realtime.records import Measurement
from swin_flax.realtime.settings import MonitorSettings
from swin_flax.realtime.sinks.overlay import ALERT_COLORS
from swin_flax.realtime.sinks.timeline import Timeline


@pytest.mark.parametrize(("seconds", "expected_levels"), [(0, [False] * 3), (7200, [True, False, False])])
def test_timeline_shows_short_alert_in_long_recording(seconds, expected_levels):
    policy, timeline = AlertPolicy(MonitorSettings()), Timeline(MonitorSettings())
    for time in range(seconds):
        yaw = 50.0 if 100 <= time < 105 else 0.0
        result = policy.update(Measurement(time, eyes=(0, 0), yaw=yaw, pitch=0.0, roll=0.0, mouth_opening=0.0))
        timeline.write_result(result)
        timeline.write_events(result.events)
    image = read_image(timeline.render_png())
    assert [(abs(image - list(color)).max(axis=-1) < 20).any() for color in ALERT_COLORS] == expected_levels
