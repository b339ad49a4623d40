"""Per-frame measurements of the driver."""
