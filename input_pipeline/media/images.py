"""Decodes an image file to upright 8-bit RGB."""

import io
import os
import warnings
from pathlib import Path

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image

from input_pipeline.media.file_types import MAX_PIXELS, UnreadableError, validate_image_size
from input_pipeline.media.pixels import Image, convert_to_rgb, reduce_bit_depth, rotate_image

# Pillow warns of sizes that are rejected here anyway, and of malformed metadata without naming the file.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin)")


def read_image(file: str | os.PathLike[str] | bytes, name: object = None) -> Image:
    """Decodes any raster format that Pillow reads, and applies the EXIF orientation.

    Args:
        file: A path, or the file's content.
        name: What error messages call the file. The default is its path.

    Raises:
        UnreadableError: The file is missing, damaged, oversized or in an unsupported format.
    """
    name = name or ("the image" if isinstance(file, bytes) else file)
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb") as stream:
            return _decode_image(stream, name)
    except UnreadableError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise UnreadableError(
            name, f"it is over the limit of {MAX_PIXELS // 10**6} megapixels; downscale it"
        ) from error
    except PIL.UnidentifiedImageError as error:
        reason = "it is damaged, or in a format that Pillow does not read (convert HEIC and JPEG XL to JPEG or PNG)"
        raise UnreadableError(name, reason) from error
    except Exception as error:  # The errors of Pillow's decoders share no narrower base.
        raise UnreadableError(name, getattr(error, "strerror", None) or f"it is damaged ({error})") from error


def _decode_image(stream: io.BufferedIOBase, name: object) -> Image:
    image = PIL.Image.open(stream)  # type: ignore[arg-type]
    validate_image_size(name, *image.size)
    if image.format == "EPS":  # Pillow would run the file as a Ghostscript program.
        raise UnreadableError(name, "it is PostScript; save it as PNG")
    if image.mode == "F":
        raise UnreadableError(name, "its pixels are floating-point, with no fixed range; save it as PNG")
    is_16_bit_color = image.mode in ("RGB", "RGBA") and ";16" in str(image.tile) and image.format in ("PNG", "TIFF")
    image.load()
    orientation = image.getexif().get(PIL.ExifTags.Base.Orientation)
    if is_16_bit_color:  # Pillow keeps only the high byte.
        stream.seek(0)
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        bgr = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), flags)
        pixels = reduce_bit_depth(np.asarray(bgr)[..., ::-1])
    elif image.mode.startswith("I"):  # Pillow would clip 16-bit gray to white.
        pixels = convert_to_rgb(reduce_bit_depth(np.asarray(image)))
    else:
        image.info.pop("transparency", None)
        pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    # Pillow's exif_transpose also rewrites the other tags, and fails on malformed ones.
    quarter_turns = next((turns for turns, tags in enumerate([(5, 8), (3, 4), (6, 7)], 1) if orientation in tags), 0)
    return rotate_image(cv2.flip(pixels, 1) if orientation in (2, 4, 5, 7) else pixels, quarter_turns)
