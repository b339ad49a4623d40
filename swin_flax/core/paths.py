"""One spelling for the paths that tables, archives and annotation files hold."""

import posixpath
import unicodedata


def normalize_path(path: str) -> str:
    """Returns the same spelling on every system: forward slashes, NFC, valid UTF-8."""
    text = path.replace("\\", "/").encode(errors="surrogateescape").decode(errors="backslashreplace")
    return posixpath.normpath(unicodedata.normalize("NFC", text))
