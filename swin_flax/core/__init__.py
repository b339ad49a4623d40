"""Errors, files, downloads, tables and labels: the bottom layer, which imports no JAX."""
