"""Which files are images and videos, and the error for one that cannot be read."""

import posixpath

from swin_flax.core.errors import UserError

# HEIC and JPEG XL are listed although Pillow cannot decode them, so that such photos are reported with that cause.
IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".avif",
    ".heic", ".heif", ".jxl", ".jp2", ".j2k", ".jpx", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".pcx", ".qoi", ".sgi",
})  # fmt: skip
VIDEO_SUFFIXES = frozenset({
    ".avi", ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".mpg", ".mpeg", ".m2v", ".vob", ".ts",
    ".mts", ".m2ts", ".m2t", ".wmv", ".asf", ".flv", ".f4v", ".ogv", ".mxf", ".nut", ".dv", ".dav", ".ivf", ".y4m",
    ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".gif",
})  # fmt: skip
MAX_PIXELS = 64_000_000  # Of an image or a video frame.


class UnreadableError(UserError):
    """One file is corrupt, truncated or oversized. A command that reads many files lists it and continues."""

    def __init__(self, name: object, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


def is_image(path: object) -> bool:
    return posixpath.splitext(str(path))[1].lower() in IMAGE_SUFFIXES


def is_video(path: object) -> bool:
    return posixpath.splitext(str(path))[1].lower() in VIDEO_SUFFIXES


def is_system_file(name: str) -> bool:
    """Returns whether a file or directory is hidden, or is metadata of an operating system or a file server."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")


def validate_image_size(name: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        reason = f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels; downscale it"
        raise UnreadableError(name, reason)
