"""Applies the loader's augmentation parameters inside a jitted step, so that workers only decode and resize.

Each stage equals its OpenCV counterpart in `augmentation.augment_image` up to rounding. Noise has the same standard
deviation and other samples.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from input_pipeline.augmentation import compute_color_jitter, compute_contrast_normalization

Pixels = UInt8[Array, "height width channels"]


def apply_device_augmentation(batch: dict[str, Any]) -> dict[str, Any]:
    """Augments `batch["images"]` row by row and removes `batch["augmentation"]`. Without that key, returns `batch`."""
    if "augmentation" not in batch:
        return batch
    batch = dict(batch)
    params = batch.pop("augmentation")
    batch["images"] = {stream: _augment_images(images, params[stream]) for stream, images in batch["images"].items()}
    return batch


@jax.jit  # Streams of one size are traced once.
@jax.vmap
def _augment_images(image: Pixels, params: dict[str, Array]) -> Pixels:
    if "normalize_contrast" in params:
        image = _scale_pixels(image, *compute_contrast_normalization(image.mean(), image.std()))
    image = _warp_affine(image, params["warp"])
    image = _scale_pixels(image, *compute_color_jitter(image.mean(), *params["jitter"]))
    if "filter" in params:
        image = _erase_box(_add_noise(_apply_filter(image, *params["filter"]), *params["noise"]), *params["erase"])
    return image


def _to_uint8(values: Array) -> Pixels:
    return jnp.rint(values).clip(0, 255).astype(jnp.uint8)


def _scale_pixels(image: Pixels, gain: Array, bias: Array) -> Pixels:
    return _to_uint8(image * gain + bias)


def _warp_affine(image: Pixels, inverse_matrix: Float[Array, "2 3"]) -> Pixels:
    """Samples bilinearly, with replicated borders."""
    height, width, channels = image.shape
    rows, columns = jnp.arange(height)[:, None], jnp.arange(width)
    # Not a matrix product, which accelerators would round to TF32 or bfloat16.
    x, y = (a * columns + b * rows + offset for a, b, offset in inverse_matrix)
    x, y = x.clip(0, width - 1), y.clip(0, height - 1)
    left, top = jnp.floor(x).clip(max=width - 2), jnp.floor(y).clip(max=height - 2)
    x_weight, y_weight = (x - left)[..., None], (y - top)[..., None]
    indices = top.astype(jnp.uint32) * width + left.astype(jnp.uint32)
    pixels = image.reshape(height * width, channels)
    top_left, top_right, bottom_left, bottom_right = (
        pixels.at[indices + offset].get(mode="promise_in_bounds").astype(jnp.float32)
        for offset in (0, 1, width, width + 1)
    )
    upper = top_left + x_weight * (top_right - top_left)
    lower = bottom_left + x_weight * (bottom_right - bottom_left)
    return _to_uint8(upper + y_weight * (lower - upper))


def _apply_filter(image: Pixels, blur_sigma: Array, downsampled_height: Array, downsampled_width: Array) -> Pixels:
    """Blurs, downsamples and upsamples. All three are linear and separable, so each axis takes one matrix product."""
    vertical, horizontal = (
        _compute_resampling_matrix(size, downsampled_size) @ _compute_blur_matrix(size, blur_sigma)
        for size, downsampled_size in zip(image.shape[:2], (downsampled_height, downsampled_width), strict=True)
    )
    return _to_uint8(jnp.einsum("ih,hwc,jw->ijc", vertical, image.astype(jnp.float32), horizontal))


def _compute_blur_matrix(size: int, sigma: Array) -> Float[Array, "size size"]:
    """`cv2.GaussianBlur` along one axis, with reflected borders. The identity if `sigma` is 0."""
    targets, sources = jnp.arange(size)[:, None], jnp.arange(size)
    radius = jnp.rint(6 * sigma + 1) // 2

    def compute_weights(positions: Array) -> Array:
        distances = jnp.abs(positions - targets)
        return jnp.exp(-0.5 * (distances / jnp.maximum(sigma, 1e-3)) ** 2) * (distances <= radius)

    reflected = compute_weights(-sources) * (sources > 0) + compute_weights(2 * size - 2 - sources) * (
        sources < size - 1
    )
    weights = compute_weights(sources) + reflected
    return weights / weights.sum(axis=1, keepdims=True)


def _compute_resampling_matrix(size: int, downsampled_size: Array) -> Float[Array, "size size"]:
    """Area averaging down to `downsampled_size`, then linear interpolation back to `size`."""
    sources, scale = jnp.arange(size), size / downsampled_size
    positions = ((sources[:, None] + 0.5) / scale - 0.5).clip(0, downsampled_size - 1)
    cells = jnp.floor(positions)

    def compute_overlaps(cells: Array) -> Array:
        return (jnp.minimum(sources + 1, (cells + 1) * scale) - jnp.maximum(sources, cells * scale)).clip(0) / scale

    return (cells + 1 - positions) * compute_overlaps(cells) + (positions - cells) * compute_overlaps(cells + 1)


def _add_noise(image: Pixels, std: Array, seed: Array) -> Pixels:
    return _to_uint8(image + std * jax.random.normal(jax.random.key(seed.astype(jnp.uint32)), image.shape))


def _erase_box(image: Pixels, top: Array, left: Array, bottom: Array, right: Array, value: Array) -> Pixels:
    rows, columns = jnp.arange(image.shape[0])[:, None, None], jnp.arange(image.shape[1])[:, None]
    is_erased = (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)
    return jnp.where(is_erased, value.astype(jnp.uint8), image)
