"""Labelled intervals of videos: one model, a parser for each format, and the label of each frame."""
