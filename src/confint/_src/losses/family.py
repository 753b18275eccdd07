"""The contract between `glm()` and a family: its links, its loss, and how it reads and validates the response."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InvalidInputError, format_value, reject_options, validate_choice
from confint._src.formula.parser import Factor
from confint._src.frame import outcomes
from confint._src.frame.model_frame import ChunkColumn, ChunkResponse, FrameSource
from confint._src.losses.base import LinearPredictorLoss
from confint._src.losses.links import Link
from confint._src.losses.response import REAL_SUPPORT, Support


class ResponseSpec(NamedTuple):
    """The arguments of `glm()` that define the response.

    Attributes:
        response: The formula's response.
        trials: The `trials=` argument, if it was passed.
        event_label: The result of `Family.resolve_event`.
        sufficient_event_count: A number of events that suffices for any model. Above it, a lower bound may be reported.
        compute_offset: Computes the total offset of one chunk, if there is one.
    """

    response: Factor
    trials: Factor | None
    event_label: object
    sufficient_event_count: int
    compute_offset: ChunkColumn | None


class FamilyResponse(NamedTuple):
    """A validated response of K groups.

    Attributes:
        compute_columns: Computes the columns that the loss reads from one chunk.
        event_counts: The number of events, of shape (K,), if it limits the accuracy of the estimates.
    """

    compute_columns: ChunkResponse
    event_counts: FloatArray | None = None


@dataclass(frozen=True, eq=False)
class Family:
    """A value of `family=`. The base class reads one numeric response column.

    Attributes:
        name: The value of `family=` that selects it.
        display_name: Its name in titles.
        loss_constructors: The constructor of the loss for each link. The first link is the default.
        support: The values that the response can take.
        synonyms: Other names, for which an error message suggests `name`.
    """

    name: str
    display_name: str
    loss_constructors: Mapping[Link, Callable[[], LinearPredictorLoss]]
    support: Support = REAL_SUPPORT
    synonyms: tuple[str, ...] = ()

    def resolve_link(self, link_name: str | None) -> Link:
        """Return the link that `link=` names, or the default for None.

        Raises:
            InvalidInputError: If the family has no such link.
        """
        if link_name is None:
            return next(iter(self.loss_constructors))
        links = {link.name: link for link in self.loss_constructors}
        synonyms = {synonym: link.name for link in self.loss_constructors for synonym in link.synonyms}
        return links[validate_choice(f"{self.name} link", link_name, links, synonyms)]

    def build_loss(self, link: Link) -> LinearPredictorLoss:
        """Build the loss for one of the family's links."""
        return self.loss_constructors[link]()

    def format_model_name(self, link: Link) -> str:
        """Format the name of the model, for a title."""
        return f"{self.display_name} regression, {link.name} link"

    def validate_options(self, trials: object, event: object) -> None:
        """Raise UnsupportedOptionError if `trials` or `event` is passed and does not apply."""
        reject_options(f"with family={self.name!r}. It is for 'binomial'.", trials=trials, event=event)

    def resolve_event(self, response: Factor, trials: Factor | None, event: object, frame: FrameSource) -> object:
        """Return the value of `response` that is the event, or None if the response is used as a number."""
        return None

    def apply_offset(self, frame: FrameSource, compute_offset: ChunkColumn | None) -> None:
        """Make the offset a part of the linear predictor of the rows of `frame`."""
        frame.set_offset(compute_offset)

    def prepare_response(self, spec: ResponseSpec, frame: FrameSource) -> FamilyResponse:
        """Validate the response in `frame`, and count its events.

        Raises:
            InvalidInputError: If the response is not numeric, or is outside the support.
        """
        compute_values = outcomes.prepare_numeric_response(spec.response, frame)
        minimum = frame.reduce_column(compute_values, np.minimum)
        if not self.support.contains_value(minimum):
            raise InvalidInputError(
                f"The response {format_value(spec.response.name)} holds {minimum:g}, and family={self.name!r} needs "
                f"values that are {self.support.description}. Check the response, or use another family."
            )
        event_counts = self.count_events(spec, frame, compute_values)
        return FamilyResponse(lambda chunk: [compute_values(chunk)], event_counts)

    def count_events(self, spec: ResponseSpec, frame: FrameSource, compute_values: ChunkColumn) -> FloatArray | None:
        """Count the events in each group, or return None if the response does not consist of events."""
        return None
