"""What the families for counts share."""

import numpy as np

from confint._src.base.arrays import FloatArray, NumericArray
from confint._src.frame.model_frame import ChunkColumn, FrameSource, ModelFrame
from confint._src.losses.base import LossInputs
from confint._src.losses.family import Family, ResponseSpec
from confint._src.losses.glm import GlmResponse, LogLinkLoss
from confint._src.losses.response import NONNEGATIVE_SUPPORT

MIN_VARIANCE_ETA = -300  # keeps the variance exp(η) positive


class CountResponse(GlmResponse):
    """A nonnegative response with V(μ) = μ. A conformal interval learns any overdispersion from the residuals."""

    support = NONNEGATIVE_SUPPORT

    def compute_variance_function_sqrt(self, eta: FloatArray) -> FloatArray:
        """Compute sqrt(μ)."""
        return self.link.compute_mean_power(eta, 0.5)

    def is_count_response(self, response: FloatArray) -> bool:
        """Test whether every value is an integer, which the estimates do not require."""
        return bool((response == np.floor(response)).all())


class CountLoss(LogLinkLoss):
    """A loss with the log link, for a response that can be zero."""

    is_convex = True

    def get_recession_direction(self, outcomes: FloatArray) -> FloatArray:
        """Get the recession direction: −1 for a zero response, and otherwise 0."""
        return np.where(outcomes[0] == 0, -1.0, 0.0)


def compute_positive_mean(inputs: LossInputs) -> FloatArray:
    """Compute μ = exp(η), bounded away from zero so that a variance that is computed from it is positive."""
    return np.exp(np.maximum(inputs.eta, MIN_VARIANCE_ETA))


class CountFamily(Family):
    """A family whose response is a number of events."""

    def count_events(self, spec: ResponseSpec, frame: FrameSource, compute_values: ChunkColumn) -> FloatArray:
        """Count the events in each group. A value that is not an integer counts as one event."""

        def count_row_events(chunk: ModelFrame) -> NumericArray:
            """Count the events of each row."""
            values = compute_values(chunk)
            return np.where(np.floor(values) == values, values, 1)

        positive_row_counts = frame.reduce_group_sums(lambda chunk: compute_values(chunk) > 0)
        if positive_row_counts.min() >= spec.sufficient_event_count:
            return positive_row_counts
        return frame.reduce_group_sums(count_row_events)
