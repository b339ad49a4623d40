"""Third-party files, which are downloaded once into the user's cache and verified by checksum."""

import dataclasses
import hashlib
import logging
import os
import sys
import zipfile
from pathlib import Path

import platformdirs

from swin_flax.core.errors import UserError

logger = logging.getLogger(__name__)

MODELS_ENV_VAR = "SWIN_FLAX_MODELS"


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("swin_flax")


@dataclasses.dataclass(frozen=True)
class Download:
    name: str
    url: str
    sha256: str | None  # None for a zip file with no published checksum; its members have CRCs.

    def matches_checksum(self, path: Path) -> bool:
        if self.sha256 is None:
            return zipfile.is_zipfile(path)
        return self.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()

    def fetch(self, advice: str) -> Path:
        """Returns the cached file, and downloads it if it is missing or damaged. `advice` ends a failure's message."""
        path = get_cache_directory() / self.name
        if path.exists() and self.matches_checksum(path):
            return path
        from swin_flax.core.locks import lock_path  # Slow to import, as pooch is, and the monitor must start quickly.

        with lock_path(path, wait=True):
            if not (path.exists() and self.matches_checksum(path)):  # Another process may have downloaded it.
                self._download(path, advice)
        return path

    def _download(self, path: Path, advice: str) -> None:
        import pooch

        path.unlink(missing_ok=True)
        logger.info("Downloading %s to %s", self.url, path)
        pooch.get_logger().setLevel(logging.WARNING)
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=30)
        try:
            pooch.retrieve(self.url, self.sha256, self.name, path.parent, downloader=downloader)
        except (OSError, ValueError) as error:
            cause = "its SHA-256 is wrong" if "SHA256" in str(error) else getattr(error, "strerror", None)
            raise UserError(f"Could not download {self.url} ({cause or type(error).__name__}). {advice}") from error
        if not self.matches_checksum(path):
            raise UserError(f"{self.url} did not return a zip file. {advice}")


def fetch_detector_weights(
    download: Download, alternative: str = "`--detector haar` needs no file, but misses more faces."
) -> Path:
    """Looks in $SWIN_FLAX_MODELS, then in the user's cache, then downloads. The checksum holds for all three.

    Args:
        download: The weights of a face or landmark detector.
        alternative: How to run without the file. It ends the message of a failed download.
    """
    directory = os.environ.get(MODELS_ENV_VAR)
    if directory and (path := Path(directory).expanduser() / download.name).exists():
        if not download.matches_checksum(path):
            raise UserError(f"{path} is damaged or another version: its SHA-256 is wrong. Get it from {download.url}.")
        return path
    return download.fetch(
        f"Put {download.name} in {get_cache_directory()}, or in a directory named by ${MODELS_ENV_VAR}. {alternative}"
    )
