"""Trained models as single ONNX or StableHLO files, verified against JAX."""
