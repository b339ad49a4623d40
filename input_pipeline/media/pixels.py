"""The image type, and conversions of pixel arrays."""

import cv2
import numpy as np
from jaxtyping import UInt8

from swin_flax.core.errors import UserError

Image = UInt8[np.ndarray, "height width 3"]  # RGB.


def convert_to_rgb(array: object) -> Image:
    """Validates a caller's uint8 gray, RGB or RGBA array, and returns it as contiguous RGB."""
    pixels = np.asarray(array)
    channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or channel_count not in (1, 3, 4) or not pixels.size:
        raise UserError(
            "An image must be uint8, of shape (height, width, 3) in RGB order or (height, width) if gray, "
            f"not {pixels.dtype} of shape {pixels.shape}."
        )
    if channel_count == 3:
        return np.ascontiguousarray(pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if channel_count == 1 else cv2.COLOR_RGBA2RGB)


def downscale_image(image: Image, max_side: int) -> Image:
    """Limits the longer side to `max_side` pixels. Never upscales."""
    height, width = image.shape[:2]
    scale = max_side / max(height, width)
    if scale >= 1:
        return image
    # Linear sampling skips no pixel down to half size, and is several times faster than area averaging.
    interpolation = cv2.INTER_LINEAR if scale >= 0.5 else cv2.INTER_AREA
    return cv2.resize(image, (max(1, round(width * scale)), max(1, round(height * scale))), interpolation=interpolation)


def rotate_image(image: Image, quarter_turns: int) -> Image:
    """Rotates counterclockwise, like `np.rot90`, into a contiguous array."""
    code = (None, cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE)[quarter_turns % 4]
    return image if code is None else cv2.rotate(image, code)


def reduce_bit_depth(pixels: np.ndarray) -> UInt8[np.ndarray, "..."]:
    """Converts 16-bit samples to 8 bits.

    Cameras store 10, 12 or 14 bits unscaled in 16-bit files, with no metadata that says so. The depth is therefore the
    smallest of 8, 10, 12, 14 and 16 bits that holds the maximum, unless the samples are upscaled 8-bit values.
    """
    samples = pixels.clip(0, 2**16 - 1).astype(np.uint16)
    is_upscaled = not (samples % 257).any() or not (samples % 256).any()
    bit_depth = 16 if is_upscaled else next(depth for depth in range(8, 17, 2) if int(samples.max()) < 2**depth)
    return np.ascontiguousarray(samples >> (bit_depth - 8), np.uint8)
