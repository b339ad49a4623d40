"""`monitor --output`: runs the monitor over many videos, or replays its policy over their stored measurements."""
