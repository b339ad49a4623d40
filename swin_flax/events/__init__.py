"""`evaluate --events`: scores detected events against interval annotations.

`monitor_events` and `prediction_events` read a `Study`, `scoring` matches and counts its events, and `tables`,
`report` and `command` write the results.
"""
