"""CLI startup in a subprocess: imported modules and the compile cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import confint


def get_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "confint", *map(str, arguments)]
    log_lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in log_lines}


@pytest.fixture
def csv_path(tmp_path):
    csv_path = tmp_path / "d.csv"
    csv_path.write_text("y,x\n1,1\n2,3\n4,2\n5,7\n")
    return csv_path


def test_cli_imports_only_required_modules(csv_path):
    assert not {"numpy", "numba", "polars"} & get_imported_modules("--help")
    modules = get_imported_modules("ols", "y ~ x", csv_path)
    assert "polars" in modules
    assert not {"pandas", "pyarrow", "formulaic", "scipy.stats", "dask", "jax", "matplotlib"} & modules


@pytest.mark.skipif(sys.platform == "win32", reason="needs a terminal")
def test_cli_without_writable_cache_runs_and_reports_compilation(csv_path, tmp_path):
    """A regular file occupies each cache directory path, so directory creation fails even for root."""
    ignore_pycache = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(confint.__file__).parent, tmp_path / "site" / "confint", ignore=ignore_pycache)
    for init_file in list(package.rglob("__init__.py")):
        (init_file.parent / "__pycache__").touch()
    cache_environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(csv_path / "nowhere"))
    environment = os.environ | cache_environment | {"PYTHONPATH": str(package.parent)}
    master_fd, slave_fd = os.openpty()
    command = [sys.executable, "-m", "confint", "mean", "y", csv_path, "--format", "csv"]
    completed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=slave_fd, text=True, check=True)
    os.close(slave_fd)
    with open(master_fd, "rb", buffering=0) as terminal_output:
        assert b"Compiling for this machine. To keep the result, set NUMBA_CACHE_DIR." in terminal_output.read(1000)
    assert completed.stdout.splitlines()[1].startswith("y,3.0,")


def test_compile_cache_is_invalidated_when_callee_changes(tmp_path):
    package = tmp_path / "loops"
    package.mkdir()
    for name in ("jit.py", "compile_cache.py"):
        source = (Path(confint.__file__).parent / "_src" / "kernels" / name).read_text()
        (package / name).write_text(source.replace("confint._src.kernels", "loops"))
    header = "from loops.jit import jit_strict\n"
    (package / "outer.py").write_text(f"{header}from loops.inner import inner\nouter = jit_strict(lambda: inner())\n")
    script = "from loops.outer import outer; print(outer(), len(outer.stats.cache_hits))"
    for value, expected in [(1, "1 0"), (1, "1 1"), (22, "22 0")]:
        if expected.endswith("0"):
            (package / "inner.py").write_text(f"{header}inner = jit_strict(lambda: {value})\n")
        completed = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
        )
        assert completed.stdout.strip() == expected
