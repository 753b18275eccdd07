"""Opening a path, a glob, a directory or a stream as a data source."""

import glob
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

from confint._src.base.errors import (
    InvalidInputError,
    format_value,
    reject_options,
)
from confint._src.blocks.streaming import memory, spill_file
from confint._src.columns.tables import DataSource
from confint._src.io import formats
from confint._src.io.delimited import DelimitedFile, FileSource
from confint._src.io.fields import DEFAULT_MISSING_MARKERS, CsvDialect
from confint._src.io.scanning import translate_read_errors
from confint._src.io.text_tables import TextSource

_MAX_SKIPPED_LINES = 100_000
_STREAM_MEMORY_DIVISOR = 8  # a stream stays in memory up to this fraction of the memory limit


def read(
    path: str | os.PathLike[str] | IO[bytes],
    *,
    sheet: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    missing: str | Sequence[str] | None = None,
) -> DataSource:
    """Open a file as `data` for any estimator, with options for what it leaves ambiguous.

    The rows are read only when an estimator needs them.

    Args:
        path: A file, a glob, a directory, or a binary stream such as `sys.stdin.buffer`.
        sheet: The name of a workbook's sheet.
        separator: The character between the fields of a text file.
        decimal: The decimal mark, "." or ",". The other may then separate thousands.
        skip: The number of lines above the header.
        missing: Missing-value markers, in addition to an empty field and NA.

    Returns:
        A data source to pass as `data`.

    Raises:
        InvalidInputError: If no file matches, a file is unreadable, or an option has an invalid value.
        UnsupportedOptionError: If an option does not apply to the file's format.

    Examples:
        >>> import io
        >>> import confint as ci
        >>> data = ci.read(io.BytesIO(b"x;y\\n1;2,5\\n2;3,5\\n3;5,0\\n4;6,2\\n"), decimal=",")
        >>> fit = ci.ols("y ~ x", data)
    """
    options = {"sheet": sheet, "separator": separator, "decimal": decimal, "skip": skip, "missing": missing}
    dialect = _build_dialect(separator, decimal, missing)
    if skip is not None and (not isinstance(skip, int) or not 0 <= skip <= _MAX_SKIPPED_LINES):
        raise InvalidInputError(
            f"skip={format_value(skip)} must be a number of lines, from 0 to {_MAX_SKIPPED_LINES:,}."
        )
    if not isinstance(path, str | os.PathLike) and not hasattr(path, "readinto"):
        raise InvalidInputError(f"read() requires a path or a binary stream as `path`; got {type(path).__name__}.")
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else getattr(path, "name", "the stream")
    source_name = "standard input" if name == "<stdin>" else format_value(name)
    with translate_read_errors(source_name):
        paths = _expand_path(name) if isinstance(path, str | os.PathLike) else []
        sources: Sequence[FileSource] = paths
        content: bytes | IO[bytes] = b""
        if isinstance(path, str | os.PathLike) and os.path.isfile(paths[0]):
            file_format = formats.detect_common_format(paths)
        else:  # a pipe can be read only once
            with open(paths.pop(0), "rb") if paths else nullcontext(path) as pipe:
                file_format, content = _buffer_stream(pipe)
            paths = []
            # A temporary file has a path only on Windows, where Polars cannot read an open file twice.
            temporary_path = getattr(content, "name", None)
            sources = [temporary_path if isinstance(temporary_path, str) else content]
        is_expanded = bool(paths) and not os.path.isfile(os.path.expanduser(name))
        if is_expanded:
            formats.reject_table_formats(paths)
        table = _open_source(file_format, sources, source_name, paths, dialect, options, is_expanded)
    if not isinstance(content, bytes):
        weakref.finalize(table, content.close)
    return table


def _build_dialect(separator: str | None, decimal: str | None, missing: str | Sequence[str] | None) -> CsvDialect:
    """Validate the text options of `read`. The dialect's separator is empty if it is to be detected."""
    separator = "\t" if separator in ("tab", r"\t") else separator
    if separator is not None and (
        not isinstance(separator, str) or len(separator.encode()) != 1 or separator in '"\r\n'
    ):
        raise InvalidInputError(f"separator={format_value(separator)} must be one character, such as ';', or 'tab'.")
    if decimal not in (None, ".", ","):
        raise InvalidInputError(f"decimal={format_value(decimal)} must be '.' or ','.")
    markers: Sequence[object] = []
    if missing is not None:
        markers = missing if isinstance(missing, list | tuple) else [missing]
    return CsvDialect(
        separator or "", decimal, (*DEFAULT_MISSING_MARKERS, *(str(marker).strip() for marker in markers))
    )


def _expand_path(path: str) -> list[str]:
    """Expand a file, a glob or a directory to distinct file paths."""
    expanded = os.path.expanduser(path)
    matches = [expanded] if os.path.exists(expanded) else sorted(glob.glob(expanded, recursive=True))
    if not matches:
        raise InvalidInputError(
            f"No file matches {format_value(path)}. Check the path; the working directory is "
            f"{format_value(os.getcwd())}."
        )
    files = (file for match in matches for file in (_list_data_files(match) if os.path.isdir(match) else [match]))
    return list(dict.fromkeys(files))


def _list_data_files(directory: str) -> list[str]:
    """List the readable files under `directory`, skipping auxiliary names that start with . or _ or ~."""
    files = [
        str(file)
        for file in sorted(Path(directory).rglob("*"))
        if formats.get_format_of_name(file) in formats.READABLE_FORMATS
        and file.is_file()
        and not any(part[0] in "._~" for part in file.relative_to(directory).parts)
    ]
    if not files:
        raise InvalidInputError(
            f"{format_value(directory)} is a directory with no CSV, Parquet, Arrow or Excel file. Check the path."
        )
    return files


def _buffer_stream(pipe: Any) -> tuple[str, bytes | IO[bytes]]:
    """Return a stream's format and its content, which is kept in an anonymous temporary file if it is large."""
    head: bytes = pipe.read(memory.get_in_memory_threshold() // _STREAM_MEMORY_DIVISOR + formats.SIGNATURE_BYTES)
    file_format = formats.get_format_of_content(head)
    if file_format == "ZIP":
        raise InvalidInputError("A workbook or ZIP archive cannot be read from a stream. Pass the workbook's path.")
    next_byte = pipe.read(1)
    if not next_byte:
        return file_format, head
    with spill_file.translate_write_errors():
        file = tempfile.TemporaryFile(dir=spill_file.get_temporary_directory())  # noqa: SIM115
        file.write(head + next_byte)
        shutil.copyfileobj(pipe, file)
        file.seek(0)
    return file_format, file


def _open_source(
    file_format: str,
    sources: Sequence[Any],
    source_name: str,
    paths: list[str],
    dialect: CsvDialect,
    options: dict[str, Any],
    is_expanded: bool,
) -> DataSource:
    """Build the data source for `file_format`, and reject the `options` that do not apply to it."""
    if file_format == "text":
        reject_options("with a text file. It applies to a workbook.", sheet=options["sheet"])
        names = [format_value(path) for path in paths] or [source_name]
        files = [
            DelimitedFile(source, name, dialect, options["skip"]) for source, name in zip(sources, names, strict=True)
        ]
        return TextSource(files, source_name, paths)
    if file_format == "Excel":
        from confint._src.io.workbooks import WorkbookSheet

        reject_options("with a workbook. It applies to a text file.", separator=options["separator"])
        return TextSource(
            [WorkbookSheet(path, options["sheet"], dialect, options["skip"]) for path in paths], source_name, paths
        )
    reject_options(f"with {file_format}, which declares its columns and their types.", **options)
    from confint._src.io.binary import BinarySource

    return BinarySource(file_format, sources, source_name, paths, is_expanded)
