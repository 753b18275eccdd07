"""The terms on which a loss and a covariance estimator agree, without either naming the other."""

from enum import Enum, StrEnum, auto


class Capability(StrEnum):
    """A property of a loss that some covariance estimators require."""

    LIKELIHOOD = auto()  # the inverse information is a covariance
    SYMMETRIC_HESSIAN = auto()  # the scores are the gradient of a loss, unlike those of estimating equations
    ROW_LEVERAGE = auto()  # each row has a scalar leverage
    KNOWN_SCORE_VARIANCE = auto()  # the variance of a row's gradient follows from the loss alone


class CurvatureType(Enum):
    """The version of a loss's derivatives that a covariance estimator uses. Many losses have only one."""

    OBSERVED = auto()  # the second derivative, or an estimate of that of the expected loss
    EXPECTED = auto()  # the Fisher information
    POSITIVE = auto()  # the observed curvature, raised so that some remains when a unit is left out
    NOMINAL = auto()  # the observed curvature, with each gradient replaced by its known standard deviation
