"""Process-wide settings that make JAX faster. Commands apply them; importing the library changes nothing."""

import contextlib
import os
import platform
from pathlib import Path
from typing import Any

import filelock
import jax
from jax._src import compilation_cache

from swin_flax.core.downloads import get_cache_directory
from swin_flax.core.files import is_local
from swin_flax.core.memory import keep_freed_memory

CACHE_LIMIT_BYTES = 4 * 2**30


def configure_runtime() -> None:
    """Call before anything has run on a device."""
    keep_freed_memory()
    # On a CPU, each step queued ahead would hold its own copy of the working memory.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    enable_compilation_cache()


def simulate_devices(device_count: int) -> None:
    """Call before anything has run on a device."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)


def has_cpu_bfloat16() -> bool:
    return platform.system() == "Linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def enable_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache. Each of JAX's own variables overrides only its one setting."""
    settings: dict[str, Any] = {
        "jax_compilation_cache_dir": str(get_cache_directory() / "xla"),
        "jax_persistent_cache_min_compile_time_secs": 0.1,  # JAX's default is 1.
    }
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", settings["jax_compilation_cache_dir"])
    if is_local(directory):  # JAX's eviction needs a file lock, which object storage lacks.
        settings["jax_compilation_cache_max_size"] = CACHE_LIMIT_BYTES
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    if directory and jax.config.values["jax_compilation_cache_max_size"] > 0:
        with contextlib.suppress(OSError):  # JAX warns about an unusable cache, and compiles without it.
            _repair_compilation_cache(Path(directory))


def _repair_compilation_cache(directory: Path) -> None:
    """Handles entries that have no access-time file, each of which makes every later write to the cache fail.

    A process that was killed while writing leaves a truncated one. A cache without a size limit writes intact ones.
    """
    for entry in directory.glob("*-cache"):
        access_time_file = entry.with_name(entry.name.removesuffix("cache") + "atime")
        if access_time_file.exists():
            continue
        with filelock.FileLock(directory / ".lockfile", timeout=10):  # JAX holds this lock while it writes.
            try:
                compilation_cache.decompress_executable(entry.read_bytes())
            except Exception:  # The type depends on which compression library is installed.
                entry.unlink(missing_ok=True)
            else:
                access_time_file.write_bytes(entry.stat().st_mtime_ns.to_bytes(8, "little"))
