"""A model frame over chunked data. It stores no per-row arrays, and each reduction is a pass over the chunks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, format_value
from confint._src.base.lazy import cached_property
from confint._src.blocks.streaming.chunks import ChunkCollection
from confint._src.blocks.streaming.cluster_counts import count_cluster_rows
from confint._src.blocks.streaming.fingerprint import Fingerprint
from confint._src.columns.tables import DataSource
from confint._src.frame.dependence import StreamedClusters
from confint._src.frame.model_frame import ChunkColumn, FrameSource, ModelFrame
from confint._src.frame.observation_options import ObservationOptions

T = TypeVar("T")

_OPTION_COLUMN_COUNT = 2  # an allowance for the weights, clusters and group codes


class SourceReader(NamedTuple):
    """The operations of a streamed frame that read its data source again.

    Attributes:
        load_rows: Loads all rows into memory, given the name of the operation that needs them.
        stream_with_cluster: Streams the same columns with the named cluster column.
        get_fingerprint: Returns the fingerprint of the used rows at the time of the first pass.
    """

    load_rows: Callable[[str], ModelFrame]
    stream_with_cluster: Callable[[str], FrameSource]
    get_fingerprint: Callable[[], Fingerprint]


@dataclass(eq=False)
class StreamedModelFrame(FrameSource):
    """A model frame whose chunks are in a spill file or on Dask workers. Clusters have 63-bit keys instead of codes.

    Attributes:
        source: The data source.
        reader: The operations that read `source` again.
        chunks: The chunks.
        empty_chunk: A chunk with no rows.
        group_sizes: The row count of each group.
        labels_by_column: For each `by=` column, the label of each group.
        dropped_counts: The number of dropped rows per reason.
        compute_offset: Computes a chunk's known part of the linear predictor.
    """

    source: DataSource
    reader: SourceReader
    chunks: ChunkCollection
    empty_chunk: ModelFrame
    group_sizes: IntArray
    labels_by_column: dict[str, list[Any]]
    dropped_counts: dict[str, int]
    compute_offset: ChunkColumn | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a Dask worker, which receives its chunk separately and never reads the source."""
        return self.__dict__ | {"source": None, "reader": None, "labels_by_column": {}}

    @property
    def schema(self) -> ModelFrame:
        """The chunk with no rows."""
        return self.empty_chunk

    @property
    def row_count(self) -> int:
        """The number of used rows."""
        return int(self.group_sizes.sum())

    @property
    def group_count(self) -> int:
        """The number of groups."""
        return len(self.group_sizes)

    @property
    def group_labels(self) -> dict[str, list[Any]]:
        """For each `by=` column, the label of each group."""
        return self.labels_by_column

    @property
    def sampling_units(self) -> StreamedClusters | None:
        """The clusters, or None for independent rows."""
        return self._cluster_keys

    @cached_property
    def _cluster_keys(self) -> StreamedClusters | None:
        """The clusters as one object, so that its identity shows which frame they belong to."""
        return None if self.empty_chunk.clusters is None else StreamedClusterKeys(self)

    @property
    def column_count(self) -> int:
        """The approximate column count of a chunk."""
        return len(self.empty_chunk.columns) + len(self.empty_chunk.labels) + _OPTION_COLUMN_COUNT

    def reduce_chunks(self, summarize: Callable[[ModelFrame], T], merge: Callable[[T, T], T]) -> T:
        """Make one pass: summarize each chunk, and merge the summaries of consecutive chunks."""
        return self.chunks.reduce(summarize, merge)

    def cache_chunk_function(self, compute: Callable[[ModelFrame], T]) -> Callable[[ModelFrame], T]:
        """Return `compute`, because no chunk stays in memory between passes."""
        return compute

    def set_offset(self, compute_offset: ChunkColumn | None) -> None:
        """Store the function that computes each chunk's offset."""
        self.compute_offset = compute_offset

    def attach_offset(self, chunk: ModelFrame) -> ModelFrame:
        """Return `chunk` with its offset."""
        return chunk if self.compute_offset is None else replace(chunk, offset=self.compute_offset(chunk))

    def count_observations(self) -> FloatArray:
        """Return the group sizes, or sum the frequency weights in one pass."""
        if self.empty_chunk.counts is None:
            return self.group_sizes.astype(np.float64)
        return self.reduce_chunks(ModelFrame.count_observations, np.add)

    def split_groups(self, buckets: IntArray) -> list["StreamedModelFrame"]:
        """Build one frame per bucket, given the bucket of each group. The group codes and sizes are unchanged."""
        collections = self.chunks.split(lambda chunk: buckets[chunk.group_codes], int(buckets.max()) + 1)
        return [replace(self, chunks=chunks) for chunks in collections]

    def load_into_memory(self, operation_name: str) -> ModelFrame:
        """Read the source again, into memory."""
        return self.attach_offset(self.reader.load_rows(operation_name))

    def verify_checksums(self) -> None:
        """Do nothing: a spill file is private, and each pass over a volatile source checks its fingerprint."""

    def encode_sampling_units(self, options: ObservationOptions) -> StreamedClusters | None:
        """Read another cluster column, and check that the used rows are unchanged."""
        cluster_name = options.cluster_dimensions[0]
        if not isinstance(cluster_name, str):
            raise UnsupportedOptionError(
                f"With data that is read in chunks, cluster= must name a column; got {type(cluster_name).__name__}."
            )
        reclustered = self.reader.stream_with_cluster(cluster_name)
        assert isinstance(reclustered, StreamedModelFrame)
        expected_checksum = self.reader.get_fingerprint().without_clusters
        if not reclustered.reader.get_fingerprint().without_clusters.matches(expected_checksum):
            raise InvalidInputError(
                f"cluster={format_value(cluster_name)} leaves other rows than the fit used: a cluster is missing, "
                "or the data has changed. Fit again with it."
            )
        return reclustered.sampling_units


@dataclass(frozen=True, eq=False)
class StreamedClusterKeys(StreamedClusters):
    """The clusters whose keys are in the chunks of `frame`. After `with_vcov`, that is not the frame of the fit."""

    frame: StreamedModelFrame

    def count_clusters(self) -> tuple[int, IntArray]:
        """Count the clusters in one pass: in total, and in each group."""
        counts = count_cluster_rows(self.frame)
        return len(np.unique(counts.keys)), np.bincount(counts.group_indices)

    def load_codes(self, operation_name: str) -> IntArray:
        """Read the source again, and return the cluster code of each of its rows."""
        self.frame.source.require_fixed_row_order(f"{operation_name} after with_vcov()")
        codes = self.frame.load_into_memory(operation_name).clusters
        assert isinstance(codes, np.ndarray)
        return codes
