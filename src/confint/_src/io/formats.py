"""Detection of file formats from suffixes and signatures."""

from pathlib import Path

from confint._src.base.errors import (
    InvalidInputError,
    format_list,
    format_value,
)

READABLE_FORMATS = ("Parquet", "Arrow", "Excel", "text")
SIGNATURE_BYTES = 8

_SUFFIXES = {
    "Parquet": ".parquet .pq .parq",
    "Arrow": ".arrow .feather .ipc",
    "Excel": ".xlsx .xlsm .xlsb .xls .ods",
    "text": ".csv .tsv .tab",
    "Arrow stream": ".arrows",
    "Stata": ".dta",
    "SPSS": ".sav .zsav .por",
    "SAS": ".sas7bdat .xpt",
    "R": ".rds .rda .rdata",
    "JSON": ".json",
    "JSON Lines": ".jsonl .ndjson",
    "pickle": ".pkl .pickle",
    "HDF5": ".h5 .hdf5",
    "ORC": ".orc",
    "Avro": ".avro",
    "database": ".sqlite .sqlite3 .duckdb",
    "ZIP": ".zip",
    "bzip2": ".bz2",
    "xz": ".xz",
}
_FORMAT_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".snappy", ".lz4", ".brotli")
_FORMAT_BY_SIGNATURE = {b"PAR1\x15": "Parquet", b"ARROW1": "Arrow", b"PK\x03\x04": "ZIP"}
# A table format keeps files of deleted and replaced rows beside the current ones. Its log says which are current.
_TABLE_FORMAT_BY_LOG = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def get_format_of_name(path: Path) -> str | None:
    """Return the format that the suffix names, looking past one that names a compression: data.parquet.gzip."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSION_SUFFIXES:
        return get_format_of_name(path.with_suffix("")) or "text"
    return _FORMAT_BY_SUFFIX.get(suffix)


def get_format_of_content(head: bytes) -> str:
    """Return the format that a file's first bytes show."""
    return next((name for signature, name in _FORMAT_BY_SIGNATURE.items() if head.startswith(signature)), "text")


def detect_common_format(paths: list[str]) -> str:
    """Return the one readable format that all the files have."""
    path_by_format = {}
    for path in paths:
        with open(path, "rb") as file:
            path_by_format[get_format_of_name(Path(path)) or get_format_of_content(file.read(SIGNATURE_BYTES))] = path
    if len(path_by_format) > 1:
        raise InvalidInputError(
            f"The files have different formats ({format_list(path_by_format.values())}). Use a glob that matches one "
            "format."
        )
    [(file_format, path)] = path_by_format.items()
    if file_format not in READABLE_FORMATS:
        raise InvalidInputError(
            f"{format_value(path)} is in {file_format} format, which is not supported. Save it as CSV or Parquet, or "
            "pass a frame."
        )
    return file_format


def reject_table_formats(paths: list[str]) -> None:
    """Reject files that a glob or a directory has collected from a Delta, Hudi or Iceberg table."""
    for directory in {parent for path in paths for parent in Path(path).absolute().parents}:
        for pattern, name in _TABLE_FORMAT_BY_LOG.items():
            if any(directory.glob(pattern)):
                raise InvalidInputError(
                    f"{format_value(str(directory))} is a {name} table, whose files also contain deleted and replaced "
                    "rows. Pass its current rows as a frame, such as polars.scan_delta(path) or "
                    "polars.scan_iceberg(path)."
                )
