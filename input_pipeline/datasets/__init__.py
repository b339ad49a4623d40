"""Readers of data sets. registry.py lists them, and says how to add one."""
