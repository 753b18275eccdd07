"""Terms that have the same name in all groups but are not comparable, because the groups' designs differ."""

from collections.abc import Collection, Iterator

from confint._src.base.errors import format_value
from confint._src.formula.expressions import walk_expression_tree
from confint._src.formula.parser import Factor
from confint._src.frame.design import DesignInfo


def _find_reference_mismatches(designs: Collection[DesignInfo]) -> Iterator[tuple[Factor, str]]:
    """Yield each categorical factor whose reference level differs between designs, with an explanation.

    Under sum coding, the reference depends on all the levels.
    """
    for factor in next(iter(designs)).categories:
        codings = [design.categories[factor] for design in designs]
        references = {
            tuple(coding.levels) if coding.has_sum_coding else coding.levels[coding.omitted_index] for coding in codings
        }
        if len(references) > 1:
            hint = "Choose one that all have, with C(x, Treatment('level'))"
            yield factor, f"they have different reference levels of {format_value(factor.name)}. {hint}"


def _find_stateful_transforms(design: DesignInfo) -> Iterator[tuple[Factor, str]]:
    """Yield each factor with a transform whose state is estimated from the group's data, with an explanation."""
    for factor in design.formula.factors:
        if any(node in design.transforms for node in walk_expression_tree(factor.node)):
            yield (
                factor,
                f"each has its own {format_value(factor.name)}. Compute it as a column, or use marginal_effects()",
            )


def find_noncomparable_terms(designs: Collection[DesignInfo]) -> dict[str, str]:
    """Map each term that is not comparable between `designs` to the cause and the remedy.

    A factor affects the terms that contain it, and the lower-order terms that those are built on.
    """
    if len(designs) < 2:
        return {}
    reference_mismatches = dict(_find_reference_mismatches(designs))
    reasons_by_term: dict[str, str] = {}
    for design in designs:
        transforms = dict(_find_stateful_transforms(design))
        for factor, reason in (reference_mismatches | transforms).items():
            # These are (factor, is_reduced) pairs. A reference level matters only where its column is omitted.
            affected_codings = {(factor, True), (factor, factor not in transforms)}
            affected_interactions = [
                {member for member, _ in interaction}
                for interaction in design.interaction_terms
                if affected_codings & set(interaction)
            ]
            for interaction, columns in design.get_term_column_ranges():
                # A categorical factor with all its levels replaces the intercept.
                factors = {
                    member for member, is_reduced in interaction if is_reduced or member not in design.categories
                }
                if any(factors <= affected_factors for affected_factors in affected_interactions):
                    reasons_by_term |= dict.fromkeys(design.names[columns.start : columns.stop], reason)
    return reasons_by_term


def find_noncomparable_effects(designs: Collection[DesignInfo], names: Collection[str]) -> dict[str, str]:
    """Map each marginal effect in `names` that is not comparable between `designs` to the cause and the remedy.

    Only differences from a reference level can be affected.
    """
    return {
        name: reason
        for factor, reason in _find_reference_mismatches(designs)
        for name in names
        if name.startswith(f"{factor.name}[")
    }
