"""Image and video decoding."""
