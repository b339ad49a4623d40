"""Settings of glibc's allocator for loops that allocate and free large buffers."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Prevents glibc from unmapping each step's buffers, which the next step would fault back in page by page.

    Threads keep their own arenas: with one, the compiler's threads contend for its lock and take 50% longer.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Returns unused memory to the system. The next step faults its buffers back in, so call it rarely."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
