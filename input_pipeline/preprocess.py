"""From crops to a model's input pixels. Training, evaluation and inference all use these functions."""

from collections.abc import Collection, Mapping
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from swin_flax.core.errors import UserError
from swin_flax.core.labels import SINGLE_EYES

StreamSizes = Mapping[str, tuple[int, int]]  # The height and width of each stream's input.


def preprocess_crop(
    crop: UInt8[np.ndarray, "h w 3"], size: tuple[int, int], grayscale: bool
) -> UInt8[np.ndarray, "height width channels"]:
    """Resizes an RGB crop to `size`, with one channel if `grayscale`. The model normalizes on the device."""
    height, width = size
    pixels = cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY) if grayscale else crop
    is_downscaling = height * width < crop.shape[0] * crop.shape[1]
    resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR)
    return resized.reshape(height, width, -1)


def get_crop_views(streams: Collection[str], crop_types: Collection[str]) -> list[dict[str, str]]:
    """Maps each stream to its crop type: one view, or two when an `eye` stream reads a whole face.

    Raises:
        UserError: If `crop_types` lacks a crop that a stream needs.
    """
    view = {stream: stream for stream in streams}
    views = [view | {"eye": eye} for eye in SINGLE_EYES] if "eye" in streams and "eye" not in crop_types else [view]
    missing = [stream for stream in streams if any(view[stream] not in crop_types for view in views)]
    if missing:
        raise UserError(
            f"The model needs the stream {', '.join(missing)}, and the data has only {', '.join(crop_types)}. "
            "Use data with those crops, or a model with other streams."
        )
    return views


def preprocess_views(
    crops: Mapping[str, UInt8[np.ndarray, "h w 3"]], streams: StreamSizes, grayscale: bool
) -> dict[str, UInt8[np.ndarray, "views height width channels"]]:
    """Returns the model input of one example, from its crops by type."""
    views = get_crop_views(streams, crops)
    return {
        stream: np.array([preprocess_crop(crops[view[stream]], size, grayscale) for view in views])
        for stream, size in streams.items()
    }


def combine_views(probabilities: Float[Any, "batch views classes"]) -> Float[Any, "batch classes"]:
    """Selects the view with the highest probability of class 0, so a face is closed only when every eye is."""
    return probabilities[np.arange(len(probabilities)), probabilities[..., 0].argmax(axis=1)]
