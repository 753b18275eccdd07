"""The command-line interface."""

import gc
import io
import sys

from confint.cli.commands import main

__all__ = ["main", "start"]

# Imports dominate a short command, and garbage collection finds little among their objects.
_GARBAGE_COLLECTION_THRESHOLD = 100_000


def start() -> None:
    """Configure the garbage collector and the output encoding of a standalone process, and call `main`."""
    gc.set_threshold(_GARBAGE_COLLECTION_THRESHOLD)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows redirects in a legacy code page, which lacks most labels
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        main(prog_name="confint", windows_expand_args=False)  # click would expand even quoted globs and formulas
    finally:
        gc.freeze()
