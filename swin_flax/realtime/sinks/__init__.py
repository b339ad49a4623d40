"""The monitor's outputs: files, overlays, the window and the alarm sound."""
