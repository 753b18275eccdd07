"""Threads, forks, containers, Windows and changes in dependencies."""

import ast
import importlib.metadata
import io
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pytest
from user_losses import LINEAR_START, compute_squared_loss

import confint as ci
from confint import cli
from confint._src.blocks.streaming.memory import read_cgroup_limits

ROOT = Path(__file__).parents[2]
RUN_KERNEL = (
    "from confint._src.columns.groups import count_rows_by_code; import numpy; "
    "print(count_rows_by_code(numpy.array([0, 1, 1]), 2))"
)


def run_python(*arguments, directory=None, **environment):
    command = [sys.executable, *arguments]
    completed = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, timeout=120)
    assert completed.returncode == 0, completed.stderr.decode()
    return completed.stdout.decode().strip()


@pytest.mark.parametrize(("pattern", "content"), [("*.nbi", b""), ("*.nbi", b"garbage"), ("*.nbc", b"")])
def test_damaged_compile_cache_is_rebuilt(pattern, content, tmp_path):
    run_python("-c", RUN_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    [path] = tmp_path.rglob(pattern)
    path.write_bytes(content)
    assert run_python("-c", RUN_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) == "[1 2]"
    assert len(path.read_bytes()) > len(content)


def test_kernels_use_public_cache_if_private_name_is_missing(tmp_path):
    rename = """
from numba.core.caching import Cache
load_overload = Cache._load_overload
del Cache._load_overload
Cache.load_overload = lambda cache, signature, context: (context.refresh(), load_overload(cache, signature, context))[1]
"""
    assert run_python("-c", rename + RUN_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) == "[1 2]"
    assert list(tmp_path.rglob("*.nbi"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_fits_polars_frames_and_rejects_files(tmp_path):
    (tmp_path / "data.csv").write_text("y\n1\n2\n6\n")
    script = """
import multiprocessing, confint as ci
flights = ci.example("flights")
def compute_estimate(is_file):
    try:
        return ci.mean("y", "data.csv").estimate if is_file else ci.mean("arr_delay", flights, by="origin").estimate[0]
    except ci.InferenceError as error:
        return "spawn" in str(error)
expected = [compute_estimate(False), compute_estimate(True) == 3]
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map_async(compute_estimate, [False, True]).get(60) == expected)
"""
    assert run_python("-c", script, directory=tmp_path) == "True"


@pytest.mark.parametrize(
    ("membership", "prefix", "file_name"),
    [
        ("0::/slurm/job/step", "", "memory.max"),
        ("5:cpu:/\n4:memory:/slurm/job/step", "memory", "memory.limit_in_bytes"),
    ],
)
def test_read_cgroup_limits_includes_ancestors(membership, prefix, file_name, tmp_path):
    (tmp_path / "cgroup").write_text(membership)
    step = tmp_path / prefix / "slurm" / "job" / "step"
    step.mkdir(parents=True)
    (step / file_name).write_text("max\n")
    (step.parent / file_name).write_text("4096\n")
    assert read_cgroup_limits(tmp_path / "cgroup", tmp_path) == [4096]


@pytest.mark.parametrize("has_path", [False, True], ids=["POSIX", "Windows"])
def test_long_stream_is_read_from_temporary_file(has_path, monkeypatch):
    monkeypatch.setenv("CONFINT_MEMORY", "20kB")
    if has_path:
        monkeypatch.setattr(tempfile, "TemporaryFile", tempfile.NamedTemporaryFile)
    text = "y\n" + "".join(f"{value}\n" for value in range(1000))
    assert ci.mean("y", ci.read(io.BytesIO(text.encode()))).estimate == pytest.approx(np.arange(1000).mean())


def test_redirected_output_is_utf8_in_legacy_code_page(tmp_path):
    (tmp_path / "data.csv").write_text("g,y\nŁódź,1\nŁódź,2\n", encoding="utf-8")
    arguments = ["-m", "confint", "mean", "y", "data.csv", "--by", "g"]
    assert "Łódź" in run_python(*arguments, directory=tmp_path, PYTHONIOENCODING="cp1252")


def test_start_does_not_expand_arguments(monkeypatch):
    options = {}
    monkeypatch.setattr(cli, "main", options.update)
    monkeypatch.setattr(cli, "gc", type("Collector", (), {"set_threshold": id, "freeze": list}))
    cli.start()
    assert options["windows_expand_args"] is False


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [project["optional-dependencies"][name] for name in ("dask", "excel", "jax", "plot")]
    requirements = [requirement for group in (project["dependencies"], *extras) for requirement in group]
    declared = {re.split(r"[\[>]", requirement)[0] for requirement in requirements}
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    distributions = importlib.metadata.packages_distributions()
    for package in {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"confint"}:
        assert declared & {name.lower().replace("_", "-") for name in distributions[package]}, package


def test_missing_jax_error_gives_install_command():
    code = "import sys; sys.modules['jax'] = None; import confint; confint.minimize(len, [1], {'a': 1})"
    assert "pip install jax" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_fork_after_jax_initialization_is_rejected(sample_data, monkeypatch):
    fit = ci.minimize(compute_squared_loss, sample_data, LINEAR_START)
    monkeypatch.setattr("os.getpid", lambda: -1)
    for call in (lambda: ci.minimize(compute_squared_loss, sample_data, LINEAR_START), lambda: fit.with_vcov("HC1")):
        with pytest.raises(ci.InferenceError, match="spawn"):
            call()
