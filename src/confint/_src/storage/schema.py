"""The record types of the stored format, and the classes that they are restored to.

Type tags and field keys are the format, so they change only with a new `FORMAT_VERSION` and a migration. Class paths
and attribute names are free to change: update them here.
"""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

FORMAT_VERSION = 2


class RecordType(NamedTuple):
    """How the instances of one class are stored.

    Attributes:
        class_path: Below `confint._src`. It is text so that restoring a result imports only what that needs.
        fields: The stored fields, each `key` or `key=attribute`. An attribute that an instance lacks, such as a cached
            property that was never computed, is left out.
        detached: The attributes that hold rows or the user's code, which are restored as None.
        constructor: The path of a function that builds an instance from the attributes, if those are properties.
    """

    class_path: str
    fields: str
    detached: str = ""
    constructor: str = ""


def load_definition(path: str) -> Any:
    """Import the class or function at a path below `confint._src`."""
    module_name, _, name = path.rpartition(".")
    return getattr(import_module(f"confint._src.{module_name}"), name)


@cache
def parse_fields(fields: str) -> dict[str, str]:
    """Map each key in a list of fields, such as "n terms=names", to its attribute."""
    return {field.partition("=")[0]: field.rpartition("=")[2] for field in fields.split()}


# The stored names of the methods and functions that a record may refer to, besides NumPy's functions.
METHODS = {"correlations": "compute_unscaled_covariance", "inverse_link": "apply_inverse_link"}
FUNCTIONS = {"exp_ignoring_overflow": "postestimation.transformation._exp"}

RECORD_TYPES = {
    # Results
    "estimate": RecordType(
        "results.estimates.Estimate", "table=_table estimate_indices=_estimate_indices group_index=_group_index"
    ),
    "estimates": RecordType(
        "results.estimates.Estimates", "table=_table estimate_indices=_estimate_indices group_index=_group_index"
    ),
    "fit": RecordType("results.fit.Fit", "table=_table estimate_indices=_estimate_indices group_index=_group_index"),
    "test": RecordType(
        "results.wald_test.Test", "hypotheses statistic restriction_count=restrictions df p_value method notes"
    ),
    "simulation": RecordType(
        "results.simulation.Simulation",
        (
            "title=_title labels=_labels truth=_truth values=_values is_scalar=_is_scalar "
            "frame_library=_frame_library level method n notes"
        ),
    ),
    "table": RecordType(
        "results.table.Table",
        (
            "title=_title row_names=_row_names columns=_columns show=_show has_stars=_has_stars "
            "has_selected_terms=_has_selected_terms"
        ),
    ),
    "table_column": RecordType("report.columns.ResultColumn", "name report estimate_indices statistics"),
    "report": RecordType(
        "report.records.EstimateReport",
        (
            "title labels values group_sizes level side null method n dropped_counts facts notes is_ratio "
            "is_simultaneous"
        ),
    ),
    # Estimates and their provenance
    "inference_table": RecordType(
        "model.inference_table.InferenceTable",
        (
            "metadata interval_options interval_result terms group_indices n covariance_source model interval_factory "
            "method submodel_count is_quiet linearization simultaneous_family rank max_t_distribution "
            "effective_interval values"
        ),
        detached="refit",
    ),
    "metadata": RecordType(
        "model.inference_table.ResultMetadata",
        (
            "title frame_library dropped_counts group_labels index is_ratio noncomparable_terms has_explicit_null "
            "untested_terms"
        ),
    ),
    "interval_result": RecordType("model.inference_table.IntervalResult", "interval diagnostics failures"),
    "diagnostics": RecordType("model.diagnostic_log.Diagnostics", "entries is_general"),
    "linearization": RecordType(
        "model.inference_table.Linearization", "parent jacobian covariate_variance covariate_df is_linear"
    ),
    "covariate_variance": RecordType(
        "model.covariate_variance.CovariateSamplingVariance", "partitions within_group_variance group_indices"
    ),
    "covariate_gram": RecordType("model.covariate_variance.InfluenceGramFactors", "sign is_one_way left right"),
    "derived_covariance": RecordType("postestimation.contrasts.DerivedCovariance", "linearization"),
    "prediction_covariance": RecordType("postestimation.prediction._PredictionCovariance", "groups size is_clustered"),
    "group_prediction": RecordType(
        "postestimation.prediction._GroupPrediction",
        "estimate_indices values whitened_contrasts matrix residual_variance has_bounded_df",
    ),
    "bootstrap_distribution": RecordType(
        "postestimation.replicates.BootstrapDistribution",
        (
            "terms estimate values scheme interval_options unit_count is_estimable inherited_notes parameter_bounds "
            "jackknife std_errors inversion first_failure"
        ),
    ),
    "jackknife": RecordType("resampling.jackknife.JackknifeEstimates", "values strata multiplicities"),
    # Interval methods
    "interval_options": RecordType("intervals.base.IntervalOptions", "level side null"),
    "precomputed_interval": RecordType(
        "intervals.base.PrecomputedInterval", "estimate std_error df interval_options limits_and_p_values description"
    ),
    "wald_interval": RecordType("intervals.wald.WaldInterval", "estimate std_error df description"),
    "mean_interval": RecordType(
        "intervals.means.MeanInterval", "estimate std_error df method population n sd skewness covariance_description"
    ),
    "population": RecordType("intervals.means.PopulationAssumptions", "sd bounds"),
    "proportion_interval": RecordType(
        "intervals.proportions.ProportionInterval", "estimate std_error df n method covariance_description"
    ),
    "quantile_interval": RecordType(
        "intervals.order_statistics.QuantileInterval",
        (
            "estimate std_error df probabilities order_statistics effective_sizes method covariance_description "
            "estimate_indices response"
        ),
    ),
    "mover_interval": RecordType(
        "intervals.mover.MoverInterval", "estimate std_error df first second correlation kind"
    ),
    "transformed_interval": RecordType(
        "intervals.transformed.TransformedInterval",
        "estimate std_error df inner function null is_increasing description_suffix",
    ),
    "bootstrap_interval": RecordType(
        "intervals.bootstrap.BootstrapInterval",
        "estimate std_error df sorted_replicates method scheme parameter_bounds acceleration scale",
    ),
    "wild_inversion_interval": RecordType(
        "intervals.bootstrap.WildBootstrapInversionInterval",
        (
            "estimate std_error df lengths=contrast_norms error=scaled_std_error shift slope "
            "squares=variance_coefficients scheme parameter_bounds"
        ),
    ),
    "simultaneous_interval": RecordType(
        "intervals.simultaneous.SimultaneousInterval", "estimate std_error df inner max_t_distribution"
    ),
    "max_t_distribution": RecordType(
        "intervals.simultaneous.MaxTDistribution", "size adjustment rank projections weights df"
    ),
    "weak_instrument_interval": RecordType(
        "intervals.instruments.WeakInstrumentInterval",
        "estimate std_error df test test_indices correlations is_anderson_rubin description",
    ),
    "anderson_rubin_test": RecordType(
        "intervals.instruments.AndersonRubinTest",
        "effects covariances instrument_count df shrinkage first_stage_f estimate_indices",
    ),
    "conformal_interval": RecordType(
        "intervals.conformal.ConformalInterval",
        "estimate std_error df scales group_indices scores lower_bound is_count_outcome advice",
    ),
    "order_statistics": RecordType("columns.ranks.OrderStatistics", "values cumulative_weights n"),
    # Interval factories
    "coefficient_intervals": RecordType("estimators.model.CoefficientIntervalFactory", "response_name event_counts"),
    "iv_intervals": RecordType(
        "estimators.instruments.InstrumentalVariableIntervalFactory", "response_name event_counts"
    ),
    "quantile_regression_intervals": RecordType(
        "estimators.regression.QuantileRegressionIntervalFactory", "response_name event_counts"
    ),
    "mean_intervals": RecordType("estimators.means.MeanIntervalFactory", "name population sd skewness"),
    "proportion_intervals": RecordType(
        "estimators.proportions.ProportionIntervalFactory", "successes n effective_sizes"
    ),
    "quantile_intervals": RecordType(
        "estimators.quantiles.QuantileIntervalFactory",
        "probabilities order_statistics estimates effective_sizes response",
    ),
    "ratio_intervals": RecordType(
        "estimators.ratios.RatioIntervalFactory", "has_weak_denominator=weak_denominator_groups"
    ),
    # The model, without its rows
    "model": RecordType(
        "model.fitted_model.FittedModel",
        (
            "batches failures n covariance_spec is_weighted submodel_count predictors covariance_batches "
            "coefficient_table log_likelihoods between_group_covariance partitions cluster_counts quadratic_forms "
            "conformal_models=_conformal_models first_stage shared_cluster_forms"
        ),
        detached="frame dependence",
    ),
    "predictors": RecordType(
        "model.fitted_model.PredictorSpec", "numeric_columns categorical_columns is_positional offsets response_name"
    ),
    "batch": RecordType("model.coefficient_table.GroupBatchFit", "group_indices design solution terms"),
    "coefficient_table": RecordType(
        "model.coefficient_table.CoefficientTable",
        (
            "terms group_indices group_offsets estimate std_error df n unit_counts is_perfect_fit covariance_blocks "
            "description method_details diagnostics failures lags"
        ),
    ),
    "first_stage": RecordType(
        "model.first_stage_tests.FirstStageDiagnostics", "f test test_indices correlations ignores_clusters"
    ),
    "conformal_model": RecordType(
        "model.conformal.ConformalScaleModel",
        ("whitening_matrix direction center blend floor is_count_outcome scores sd min_index max_distance curvature"),
    ),
    "covariance_spec": RecordType(
        "covariance.specification.CovarianceSpec",
        "name cluster_names time_name lags df default_name=estimator_name",
        constructor="covariance.parser.restore_covariance_spec",
    ),
    "quadratic_forms": RecordType("covariance.quadratic_forms.CovarianceQuadraticForms", "partition_sums"),
    "shared_cluster_forms": RecordType(
        "covariance.shared_cluster_forms.SharedClusterForms",
        (
            "sign is_one_way marginal_forms batch_offsets basis_offsets axis_indices meat squared_norms traces "
            "trace_products "
            "overlaps cluster_count"
        ),
    ),
    "sandwich_sums": RecordType(
        "covariance.sums.SandwichSums",
        (
            "meat satterthwaite_sums off_diagonal_sum unit_leverage_share unit_counts quadratic_forms sign "
            "is_one_way lags nested_rank absorbed_variance_fraction min_variance has_approximate_leverage "
            "quartic_form is_quartic_form_exact"
        ),
    ),
    "solution": RecordType(
        "solvers.solution.ModelSolution",
        (
            "loss preconditioner working_coefficients whitening_matrix coefficients=term_coefficients n total_weight "
            "loss_value leverage_tolerance score_tolerance is_perfect_fit failures warnings null_loss_value "
            "separation_limits nuisance pearson_statistic has_zero_curvature breads classical_whitening_matrix "
            "has_rank_one_hessians fixed_effects stages"
        ),
        detached="attached_design_matrix",
    ),
    "preconditioner": RecordType(
        "solvers.preconditioning.Preconditioner",
        "centers response_centers is_unaliased bases aliases column_tolerances",
    ),
    "fixed_effects": RecordType(
        "solvers.absorbed.FixedEffectsFit", "levels level_coefficients rank is_rank_exact components first_group_index"
    ),
    "level_coefficients": RecordType("solvers.effects.LevelCoefficients", "values weights column_tolerances"),
    "fixed_effect_levels": RecordType(
        "blocks.levels.FixedEffectLevels", "factors labels keys", detached="attached_codes"
    ),
    # Formulas
    "design": RecordType("frame.design.DesignInfo", "formula categories transforms first_stage"),
    "category": RecordType("frame.design.CategoryEncoding", "levels omitted_index has_sum_coding"),
    "formula": RecordType(
        "formula.parser.Formula", "response terms removed_columns absorbed_factors first_stage endogenous_count"
    ),
    "factor": RecordType("formula.parser.Factor", "name node coding"),
    "coding": RecordType("formula.parser.ContrastCoding", "has_sum_coding reference levels"),
    "variable_node": RecordType("formula.expressions.VariableNode", "name"),
    "constant_node": RecordType("formula.expressions.ConstantNode", "value"),
    "call_node": RecordType("formula.expressions.CallNode", "function arguments text is_logical"),
    "membership_node": RecordType("formula.expressions.MembershipNode", "argument values text"),
    "transform_node": RecordType("formula.expressions.StatefulTransformNode", "kind argument options keywords text"),
    "scaling": RecordType("formula.transforms._ScalingTransform", "center scale"),
    "polynomials": RecordType(
        "formula.transforms._PolynomialTransform", "constant centers lag_coefficients norms suffixes"
    ),
    "spline": RecordType("formula.transforms._SplineTransform", "curve lower_bound upper_bound extrapolation suffixes"),
    # Losses
    "squared_loss": RecordType("losses.squared.SquaredLoss", ""),
    "two_stage_loss": RecordType("losses.squared.TwoStageLoss", ""),
    "ratio_loss": RecordType("losses.squared.RatioLoss", ""),
    "logit_loss": RecordType("losses.binomial.LogitLoss", ""),
    "probit_loss": RecordType("losses.binomial.ProbitLoss", "uses_expected_hessian"),
    "cloglog_loss": RecordType("losses.binomial.CloglogLoss", "uses_expected_hessian"),
    "poisson_loss": RecordType("losses.poisson.PoissonLoss", ""),
    "negative_binomial_loss": RecordType("losses.negative_binomial.NegativeBinomialLoss", "uses_expected_hessian"),
    "gamma_loss": RecordType("losses.gamma.GammaLoss", "uses_expected_hessian"),
    "huber_loss": RecordType("losses.robust.HuberLoss", "k curvature"),
    "pinball_loss": RecordType("losses.robust.PinballLoss", "q density curvature"),
    "function_loss": RecordType(
        "losses.traced.JaxLoss",
        "kind is_equations is_likelihood shapes names start basis columns",
        detached="function code",
    ),
    "curve_loss": RecordType(
        "losses.curve.NonlinearLeastSquaresLoss",
        (
            "model kind is_equations is_likelihood is_least_squares estimates_dispersion shapes "
            "names start basis columns"
        ),
        detached="function code",
    ),
    "distribution_loss": RecordType(
        "losses.distribution.ScipyDistributionLoss",
        "is_discrete parameter_order fixed names start basis",
        detached="family",
    ),
}
