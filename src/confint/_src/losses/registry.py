"""The families that `glm()` accepts."""

from confint._src.base.errors import validate_choice
from confint._src.losses import binomial, gamma, gaussian, negative_binomial, poisson
from confint._src.losses.family import Family

FAMILIES: tuple[Family, ...] = (
    gaussian.FAMILY,
    binomial.FAMILY,
    poisson.FAMILY,
    gamma.FAMILY,
    negative_binomial.FAMILY,
)

_FAMILY_BY_NAME = {family.name: family for family in FAMILIES}
_NAME_BY_SYNONYM = {synonym: family.name for family in FAMILIES for synonym in family.synonyms}


def get_family(name: str) -> Family:
    """Get the family that `family=` names, ignoring letter case.

    Raises:
        InvalidInputError: If there is none.
    """
    return _FAMILY_BY_NAME[validate_choice("family", name, _FAMILY_BY_NAME, _NAME_BY_SYNONYM)]
