"""Builds the packaged eye-state model: `python -m tools.eye_model`."""
