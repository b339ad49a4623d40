"""The real-time monitor: capture -> perception -> policy -> sinks.

`capture` yields frames, `perception` reduces each to a `Measurement`, `policy` computes events from the measurements
alone, and `sinks` write and display each `FrameResult`. `Monitor` joins perception and policy; `session` joins all
four.

To add an event type, add a `ConditionTimer` to the table in `policy.alert_policy.AlertPolicy` and its thresholds to
`MonitorSettings`. If it needs a new signal, add a field to `Measurement`, set it in `FaceAnalyzer.measure_frame`, and
name it in `records.MEASUREMENT_COLUMNS`. Every sink reports a new event type without a change.
"""
