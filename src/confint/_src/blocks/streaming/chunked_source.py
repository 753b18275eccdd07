"""The interface of data sources that can be read in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from confint._src.blocks.streaming.chunks import ChunkCollection
from confint._src.columns.tables import DataSource
from confint._src.frame.model_frame import ModelFrame


class ChunkedSource(DataSource, ABC):
    """A data source that may be larger than memory, and can be read in chunks.

    Attributes:
        is_volatile: Whether every pass reads the source again.
    """

    is_volatile = False

    @abstractmethod
    def load_columns(self, numbers: Sequence[str], labels: Sequence[str], operation_name: str) -> DataSource:
        """Load the columns into memory, or raise an error that names `operation_name`."""

    @abstractmethod
    def split_into_chunks(
        self, numbers: Sequence[str], labels: Sequence[str], read: Callable[[DataSource], ModelFrame], always: bool
    ) -> DataSource | ChunkCollection:
        """Return the columns as chunks, each converted to a model frame by the given function.

        Small data is returned as an in-memory source instead, unless `always` is true.
        """

    def _load_vectors(self, numbers: Collection[str], labels: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Load the columns into memory, and return their vectors."""
        operation = "A call that resamples the data, predicts for it or passes an array beside it"
        return self.load_columns(list(numbers), list(labels), operation)._load_vectors(numbers, labels)
