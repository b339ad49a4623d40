import io
import struct
import zlib

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from input_pipeline.media.file_types import UnreadableError
from input_pipeline.media.images import read_image
from tests.media_files import encode_image, make_noise_image

COLOR = make_noise_image(0, (12, 20, 3))
GRAY = COLOR[..., 0]


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF"])
def test_read_image_applies_exif_orientation_like_pillow(image_format):
    for orientation in range(1, 9):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        content = encode_image(COLOR, image_format, exif=exif)
        np.testing.assert_array_equal(
            read_image(content), PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
        )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode_image(np.dstack([COLOR, GRAY])), COLOR),
        (encode_image(COLOR, "BMP"), COLOR),
        (encode_image(COLOR, "WEBP", lossless=True), COLOR),
        (encode_image(GRAY), np.dstack([GRAY] * 3)),
        (encode_image(np.dstack([GRAY, GRAY])), np.dstack([GRAY] * 3)),
        (encode_image(GRAY.astype(np.uint16) * 257), np.dstack([GRAY] * 3)),
        (encode_image(GRAY.astype(np.uint16) * 257, "TIFF"), np.dstack([GRAY] * 3)),
        (encode_image(GRAY.astype(np.uint16) * 257, "PPM"), np.dstack([GRAY] * 3)),
        (encode_image(PIL.Image.fromarray(GRAY).convert("P"), transparency=b"\x80" * 9), np.dstack([GRAY] * 3)),
    ],
    ids=["alpha", "bmp", "webp", "gray", "gray+alpha", "png16", "tiff16", "pgm16", "palette"],
)
def test_read_image_converts_pixel_formats_to_rgb(content, expected):
    np.testing.assert_array_equal(read_image(content), expected)


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin", "ignore:::PIL.Image")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF"])
def test_read_image_raises_only_unreadable_error_on_damage(image_format):
    exif = PIL.Image.Exif()
    exif.update({0x0112: 6, 0x010F: "camera", 0x011A: 72.0})
    content = encode_image(make_noise_image(0, (32, 48, 3)), image_format, exif=exif)
    for length in (0, 20, len(content) // 2):
        with pytest.raises(UnreadableError, match=r"Cannot read a\.img"):
            read_image(content[:length], "a.img")
    rng = np.random.default_rng(0)
    for _ in range(300):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(0, 150, 2)] = rng.integers(0, 256, 2)
        try:
            assert read_image(damaged.tobytes()).shape[2] == 3
        except UnreadableError as error:
            assert error.reason


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_read_image_rejects_oversized_header(side):
    png = encode_image(GRAY)
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(UnreadableError, match="limit of 64 megapixels"):
        read_image(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("pixels", [GRAY, COLOR], ids=["gray", "color"])
def test_read_image_infers_bit_depth_of_16_bit_files(suffix, bit_depth, pixels):
    samples = (pixels.astype(np.uint16) + 1 << bit_depth - 8) - 1
    content = cv2.imencode(suffix, np.atleast_3d(samples)[..., ::-1])[1].tobytes()
    np.testing.assert_array_equal(read_image(content), np.broadcast_to(np.atleast_3d(pixels), COLOR.shape))


def test_read_image_keeps_dark_16_bit_image_dark():
    np.testing.assert_array_equal(read_image(encode_image((GRAY // 8).astype(np.uint16) * 257))[..., 0], GRAY // 8)


@pytest.mark.parametrize("image_format", ["JPEG2000", "TGA", "PCX", "QOI", "SGI"])
def test_read_image_reads_other_pillow_formats(image_format):
    np.testing.assert_array_equal(read_image(encode_image(COLOR, image_format)), COLOR)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\0\0\0\x18ftypheic\0\0\0\0heicmif1" + bytes(64), "HEIC"), (encode_image(COLOR, "EPS"), "PostScript")],
    ids=["heic", "eps"],
)
def test_read_image_names_unsupported_format(content, message):
    with pytest.raises(UnreadableError, match=message):
        read_image(content)
