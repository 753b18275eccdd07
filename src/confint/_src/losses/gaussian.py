"""The Gaussian family, which is least squares."""

import numpy as np

from confint._src.base.arrays import NumericArray
from confint._src.frame import outcomes
from confint._src.frame.model_frame import ChunkColumn, FrameSource, ModelFrame
from confint._src.losses.family import Family, FamilyResponse, ResponseSpec
from confint._src.losses.links import IDENTITY_LINK
from confint._src.losses.squared import SquaredLoss


class GaussianFamily(Family):
    """The family of a real response."""

    def apply_offset(self, frame: FrameSource, compute_offset: ChunkColumn | None) -> None:
        """Leave `frame` without an offset, because the least squares solvers take none."""

    def prepare_response(self, spec: ResponseSpec, frame: FrameSource) -> FamilyResponse:
        """Prepare the response minus the offset."""
        compute_values = outcomes.prepare_numeric_response(spec.response, frame)

        def compute_columns(chunk: ModelFrame) -> list[NumericArray]:
            """Compute the response column of one chunk."""
            if spec.compute_offset is None:
                return [compute_values(chunk)]
            with np.errstate(invalid="ignore"):  # a dropped row can hold an infinity
                return [np.subtract(compute_values(chunk), spec.compute_offset(chunk), dtype=np.float64)]

        return FamilyResponse(compute_columns)


FAMILY = GaussianFamily(
    name="gaussian", display_name="Gaussian", loss_constructors={IDENTITY_LINK: SquaredLoss}, synonyms=("normal",)
)
