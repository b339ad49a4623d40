"""The wheel."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_wheel_contains_packages_and_configs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for directory in ("swin_flax", "input_pipeline", "configs", "tools"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    files = {file.relative_to(source).as_posix() for file in source.glob("*/**/*") if file.is_file()}
    expected = {re.sub("^configs/", "swin_flax/configs/", name) for name in files if not name.startswith("tools/")}
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)
    program = (
        "from swin_flax.config import experiments as e; print(e.CONFIG_DIRECTORY, e.extend('swt_dd_2s').model.streams)"
    )
    process = subprocess.run([sys.executable, "-c", program], cwd=site, check=True, capture_output=True, text=True)
    assert process.stdout.strip() == f"{site / 'swin_flax/configs'} ('eyes', 'mouth')"
