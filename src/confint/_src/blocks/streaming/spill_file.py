"""Temporary storage for chunks. The file is unnamed, so other processes cannot open it, and it is deleted on exit."""

import gc
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, ClassVar, NamedTuple

from confint._src.base.errors import InvalidInputError, format_value

# A record of at least this size stays memory-mapped, so that a pass pays only for the columns that it reads.
_MIN_MAPPED_BYTES = 2**20
_GARBAGE_COLLECTION_BYTES = 2**27  # an open file above this size triggers a collection before another is created
_ALIGNMENT_BYTES = 64
_PICKLE_PROTOCOL = 5  # the first with out-of-band buffers


def get_temporary_directory() -> str:
    """Return TMPDIR if it is set, and otherwise /var/tmp if it is writable, because /tmp is often in memory."""
    return "/var/tmp" if not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


@contextmanager
def translate_write_errors() -> Iterator[None]:
    """Convert an OSError from writing a temporary file to an InvalidInputError."""
    try:
        yield
    except OSError as error:
        raise InvalidInputError(
            "Data this large is kept in a temporary file, and writing it in "
            f"{format_value(get_temporary_directory())} failed: {error.strerror}. Set TMPDIR to a directory with "
            "enough free space for the columns in use."
        ) from None


def _close_file(file: IO[bytes]) -> None:
    """Close `file`, ignoring a failure to flush."""
    with suppress(OSError):  # on a full disk, the bytes that are still buffered cannot be written
        file.close()


class SpillFile:
    """An append-only temporary file of pickled values, which is closed when this object is collected."""

    _instances: ClassVar["weakref.WeakSet[SpillFile]"] = weakref.WeakSet()

    def __init__(self) -> None:
        """Create an empty file."""
        if any(other.size > _GARBAGE_COLLECTION_BYTES for other in list(self._instances)):
            gc.collect()  # the file of an unreachable fit would otherwise occupy disk space until the next collection
        self.size: int = 0
        with translate_write_errors():
            self.file = tempfile.TemporaryFile(dir=get_temporary_directory())  # noqa: SIM115
        self.lock = threading.Lock()
        self._instances.add(self)
        weakref.finalize(self, _close_file, self.file)

    def put(self, value: Any) -> "SpillRecord":
        """Append the pickle of `value` and its aligned array buffers, and return their location."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, _PICKLE_PROTOCOL, buffer_callback=buffers.append)
        spans = []
        with self.lock, translate_write_errors():
            start = self.file.seek(0, os.SEEK_END)
            end = start
            for segment in (memoryview(pickled), *(buffer.raw() for buffer in buffers)):
                end += self.file.write(bytes(-end % _ALIGNMENT_BYTES))
                spans.append((end - start, end - start + len(segment)))
                end += self.file.write(segment)
            self.file.flush()
            self.size = end
        return SpillRecord(spill_file=self, start=start, spans=spans)


class SpillRecord(NamedTuple):
    """The location of one value in a spill file.

    Attributes:
        spill_file: The file, which this reference keeps open.
        start: The byte offset of the record.
        spans: The byte ranges of the pickle and of each array buffer, relative to `start`.
    """

    spill_file: SpillFile
    start: int
    spans: list[tuple[int, int]]

    @property
    def size(self) -> int:
        """The size of the record in bytes."""
        return self.spans[-1][1]

    def get(self) -> Any:
        """Load the value without seeking, because forked processes share one file offset."""
        descriptor = self.spill_file.file.fileno()
        page_offset = self.start % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(
            descriptor, page_offset + self.size, access=mmap.ACCESS_COPY, offset=self.start - page_offset
        )
        view = memoryview(mapping)[page_offset:]
        if self.size < _MIN_MAPPED_BYTES:
            view = memoryview(bytearray(view))
        pickled, *buffers = (view[start:stop] for start, stop in self.spans)
        return pickle.loads(pickled, buffers=buffers)
