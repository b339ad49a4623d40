"""Evaluation: predictions -> metrics -> intervals -> analysis -> tables and report -> outputs."""
