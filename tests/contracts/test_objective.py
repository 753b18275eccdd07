"""The `Objective` and `Solver` contracts, with objectives and solvers that the library does not define."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from support import assert_close, assert_results_equal, make_sample_data

import confint as ci
from confint._src.losses.binomial import LogitLoss
from confint._src.losses.gamma import GammaLoss
from confint._src.solvers.dispatch import solve_problem
from confint._src.solvers.linear_predictor.solver import solve_linear_predictor_loss
from confint._src.solvers.newton import NewtonSolver
from confint._src.solvers.objective import Objective, ObjectiveEvaluation
from confint._src.solvers.problem import EstimationProblem
from confint._src.solvers.profile import ProfileLikelihood
from confint._src.solvers.root_finding import find_root
from confint._src.solvers.trust_region import minimize_by_trust_region

ROW_COUNT = 60


@dataclass
class CoxObjective(Objective):
    """The negative log partial likelihood without censoring or ties. It is a sum over risk sets, not over rows.

    `x` has shape (K, n, p), with each group's rows in order of decreasing survival time.
    """

    x: np.ndarray

    def evaluate(self, coefficients):
        eta = np.einsum("knp,kp->kn", self.x, coefficients)
        hazards = np.exp(eta)
        risk_sums = hazards.cumsum(axis=1)
        means = (hazards[..., None] * self.x).cumsum(axis=1) / risk_sums[..., None]
        moments = np.einsum("kn,kni,knj->knij", hazards, self.x, self.x).cumsum(axis=1) / risk_sums[..., None, None]
        return ObjectiveEvaluation(
            value=(np.log(risk_sums) - eta).sum(axis=1),
            gradient=(means - self.x).sum(axis=1),
            hessian=moments.sum(axis=1) - np.einsum("kni,knj->kij", means, means),
        )


def make_survival_regressors(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROW_COUNT, 2))
    return x[np.argsort(-rng.exponential(np.exp(-x @ [0.8, -0.5])))]


def compute_partial_loss(beta, x):
    return sum(np.log(np.exp(x[: row + 1] @ beta).sum()) - x[row] @ beta for row in range(len(x)))


def compute_reference_estimate(x):
    options = {"xatol": 1e-9, "fatol": 1e-13}
    return optimize.minimize(compute_partial_loss, np.zeros(2), (x,), method="Nelder-Mead", options=options).x


def run_newton(objective, start):
    solver = NewtonSolver.from_start(objective, start, np.ones(start.shape, bool))
    with np.errstate(all="ignore"):
        solver.run_iterations()
    return solver


def get_estimates(solver):
    return solver.iterate.coefficients + solver.iterate.newton_step.step


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("start", [0.0, 3.0])
def test_newton_minimizes_custom_objective_in_each_group(start, scale):
    x = np.array([make_survival_regressors(seed) for seed in range(2)])
    solver = run_newton(CoxObjective(x * scale), np.full((2, 2), start / scale))
    assert solver.is_solved.all()
    assert_close(get_estimates(solver) * scale, [compute_reference_estimate(group) for group in x], 1e-6)


def test_newton_does_not_converge_in_group_with_monotone_likelihood():
    x = np.array([make_survival_regressors(0), make_survival_regressors(1)])
    x[1, :, 0] = np.arange(ROW_COUNT) >= ROW_COUNT // 2
    assert run_newton(CoxObjective(x), np.zeros((2, 2))).is_solved.tolist() == [True, False]


def test_trust_region_and_root_finder_solve_custom_objective():
    x = make_survival_regressors(0)
    objective = CoxObjective(x[None])
    [expected] = get_estimates(run_newton(objective, np.zeros((1, 2))))
    assert_close(minimize_by_trust_region(objective, np.zeros(2), np.eye(2), 1e-20).theta, expected, 1e-9)
    assert_close(find_root(objective, np.zeros(2), 1e-10).theta, expected, 1e-9)


@pytest.mark.parametrize("root", [-1.96, 1.96])
def test_profile_of_custom_objective_matches_nested_minimization(root):
    x = make_survival_regressors(0)
    objective = CoxObjective(x[None])
    solver = run_newton(objective, np.zeros((1, 2)))
    [estimate] = get_estimates(solver)
    [whitening_matrix] = solver.iterate.newton_step.whitening_matrix
    profile = ProfileLikelihood(objective, estimate, whitening_matrix, whitening_matrix[:, 0])

    distance = profile.invert_test(root)
    restricted = optimize.minimize_scalar(lambda other: compute_partial_loss([estimate[0] + distance, other], x))
    assert_close(np.sign(distance) * np.sqrt(2 * (restricted.fun - compute_partial_loss(estimate, x))), root, 1e-7)
    assert_close(profile.compute_signed_root_deviance(distance), root, 1e-7)


def test_problem_uses_its_own_solver_and_keeps_prefit_failures(sample_data):
    expected = ci.ols("y ~ x + z", sample_data, by="arm")._table.model.batches[0].solution
    calls = []

    def solve_by_newton(problem):
        calls.append(problem)
        return solve_linear_predictor_loss(problem)

    rows = replace(expected.design_matrix, centers=None)
    problem = EstimationProblem(rows, expected.loss, {1: "known failure"}, solver=solve_by_newton)
    solution = solve_problem(problem)
    assert [call is problem for call in calls] == [True]
    assert solution.failures == {1: "known failure"}
    assert_close(solution.term_coefficients[0], expected.term_coefficients[0], 1e-10)


@pytest.mark.parametrize(("family", "loss_type", "outcome"), [("binomial", LogitLoss, "b"), ("gamma", GammaLoss, "w")])
def test_absorbed_effects_match_dummies_for_other_losses(family, loss_type, outcome, monkeypatch):
    monkeypatch.setattr(loss_type.response_type, "absorption_refusal", None)
    data = make_sample_data(400).assign(unit=np.arange(400) % 8, period=np.arange(400) % 5)
    expected = ci.glm(f"{outcome} ~ x + C(unit) + C(period)", data, family, vcov="HC0", df=np.inf)
    actual = ci.glm(f"{outcome} ~ x | unit + period", data, family, vcov="HC0", df=np.inf)
    assert_results_equal(actual["x"], expected["x"], 1e-6)


def test_absorbed_logit_drops_levels_with_constant_outcome(monkeypatch):
    monkeypatch.setattr(LogitLoss.response_type, "absorption_refusal", None)
    data = make_sample_data(400).assign(unit=np.arange(400) % 8, period=np.arange(400) % 5)
    extended = pd.concat([data, data[:10].assign(unit=8, b=1), data[10:20].assign(unit=9, b=0)])
    expected = ci.logit("b ~ x | unit + period", data, vcov="HC0")
    assert_results_equal(ci.logit("b ~ x | unit + period", extended, vcov="HC0")["x"], expected["x"], 1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_absorbed_logit_drops_the_rows_that_a_linear_program_separates(seed, monkeypatch):
    monkeypatch.setattr(LogitLoss.response_type, "absorption_refusal", None)
    rng = np.random.default_rng(seed)
    unit, period = rng.integers(8, size=(2, 200))
    # Between the two halves of the levels, the outcome is separated by both factors but by neither one alone.
    half_difference = unit // 4 - period // 4
    outcome = np.where(half_difference == 0, rng.random(200) < 0.5, half_difference > 0)
    signed_design = np.c_[np.eye(8)[unit], np.eye(8)[period]] * np.where(outcome, 1, -1)[:, None]
    # Maximize the number of rows with a margin of 1, over the directions that give no row a negative margin.
    bounds = [(None, None)] * 16 + [(0, 1)] * 200
    program = optimize.linprog(
        np.r_[np.zeros(16), -np.ones(200)], np.c_[-signed_design, np.eye(200)], np.zeros(200), bounds=bounds
    )
    data = {"b": outcome, "x": rng.normal(size=200), "unit": unit, "period": period}
    solution = ci.logit("b ~ x | unit + period", data, vcov="HC0")._table.model.batches[0].solution
    assert solution.design_matrix.row_indices.tolist() == np.flatnonzero(program.x[16:] < 0.5).tolist()
