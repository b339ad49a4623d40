"""Pretrained weights, their conversion, and the model bundle."""
