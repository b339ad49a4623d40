import os
import subprocess
import sys
from unittest import mock

import jax
import pytest

from swin_flax import runtime

PROGRAM = """
import jax, numpy
from swin_flax import runtime
runtime.configure_runtime()
jax.jit(lambda x: x @ x)(numpy.ones((8, 8), "f"))
"""


def test_compilation_cache_recovers_from_entries_without_access_time(tmp_path):
    intact = runtime.compilation_cache.compress_executable(b"executable" * 100)
    entries = {"intact": intact, "truncated": intact[:-4], "empty": b""}
    for name, content in entries.items():
        (tmp_path / f"{name}-cache").write_bytes(content)
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment |= {"JAX_COMPILATION_CACHE_MAX_SIZE": str(2**30)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | environment, check=True)
    assert sorted(entry.name.split("-")[0] for entry in tmp_path.glob("*-cache")) == ["intact", "jit__lambda"]


@pytest.mark.parametrize(("max_size", "expected"), [(None, runtime.CACHE_LIMIT_BYTES), ("1000", None)])
def test_compilation_cache_keeps_size_limit_in_other_directory(tmp_path, max_size, expected):
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    if max_size:
        environment["JAX_COMPILATION_CACHE_MAX_SIZE"] = max_size
    with mock.patch.dict(os.environ, environment, clear=True), mock.patch.object(jax.config, "update") as update:
        runtime.enable_compilation_cache()
    settings = dict(call.args for call in update.call_args_list)
    assert settings.get("jax_compilation_cache_max_size") == expected
    assert "jax_compilation_cache_dir" not in settings
