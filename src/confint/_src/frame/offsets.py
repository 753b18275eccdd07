"""The known part of the linear predictor: an offset, the log of an exposure, or their sum."""

from collections.abc import Mapping

import numpy as np

from confint._src.base.arrays import NumericArray
from confint._src.base.errors import InvalidInputError
from confint._src.formula.parser import Factor
from confint._src.frame import outcomes
from confint._src.frame.model_frame import ChunkColumn, FrameSource, ModelFrame


def prepare_total_offset(factors: Mapping[str, Factor], frame: FrameSource) -> ChunkColumn | None:
    """Return the function that computes a chunk's log(exposure) + offset, or None if `factors` has neither key.

    Raises:
        InvalidInputError: If an exposure is not positive.
    """
    compute_offset = outcomes.prepare_numeric_response(factors["offset"], frame) if "offset" in factors else None
    if "exposure" not in factors:
        return compute_offset
    compute_exposure = outcomes.prepare_numeric_response(factors["exposure"], frame)
    get_used_exposure = frame.cache_chunk_function(lambda chunk: chunk.select_used_rows(compute_exposure(chunk)))
    frame.check_chunks(lambda chunk: _check_exposure(get_used_exposure(chunk)))

    def compute_total_offset(chunk: ModelFrame) -> NumericArray:
        """Compute log(exposure) + offset."""
        log_exposure = chunk.expand_to_all_rows(np.log(get_used_exposure(chunk), dtype=np.float64), chunk.row_indices)
        return log_exposure if compute_offset is None else log_exposure + compute_offset(chunk)

    return frame.cache_chunk_function(compute_total_offset)


def _check_exposure(exposure: NumericArray) -> None:
    """Reject an exposure that is not positive."""
    if (exposure <= 0).any():
        raise InvalidInputError(
            f"exposure= holds {exposure.min():g}, and must be above 0. Leave out rows that have none."
        )
