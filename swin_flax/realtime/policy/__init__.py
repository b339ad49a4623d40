"""Events and alarms, computed from timed measurements."""
