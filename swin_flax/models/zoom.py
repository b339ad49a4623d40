"""Enlarges the center of each crop, so that an encoder has more tokens there."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Images = Float[Array, "batch height width channels"]


def zoom_center(images: Images, zoom: tuple[float, float]) -> Images:
    """Bilinear, at the same size. `jax.image` multiplies matrices, which accelerators and int8 exports round."""
    for axis, factor in enumerate(zoom, start=1):
        if factor > 1:
            center = (images.shape[axis] - 1) / 2
            coordinates = center + (np.arange(images.shape[axis]) - center) / factor
            lower = coordinates.astype(np.int32)
            before, after = (jnp.take(images, taps, axis=axis, mode="clip") for taps in (lower, lower + 1))
            fraction = (coordinates - lower).astype(np.float32).reshape(-1, *[1] * (3 - axis))
            images = before + fraction * (after - before)
    return images
