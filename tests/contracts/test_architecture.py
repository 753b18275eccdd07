"""The rules of the contracts that import-linter cannot express."""

import ast
from pathlib import Path

import pytest

import confint
from confint._src.covariance.parser import ESTIMATORS_BY_NAME
from confint._src.losses.base import LinearPredictorLoss, Loss, ParametricLoss

SOURCE_DIRECTORY = Path(confint.__file__).parent / "_src"
LOSS_FLAGS = {
    name
    for loss_class in (Loss, LinearPredictorLoss, ParametricLoss)
    for name, value in vars(loss_class).items()
    if isinstance(value, bool)
}


def walk_source(excluded_packages=()):
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py")):
        relative_path = path.relative_to(SOURCE_DIRECTORY)
        if relative_path.parts[0] not in excluded_packages:
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                yield relative_path, node


def is_loss_test(node):
    if isinstance(node, ast.Attribute):
        return node.attr in LOSS_FLAGS and ast.unparse(node.value).endswith("loss")
    is_class_test = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass", "type")
    return is_class_test and "loss" in ast.unparse(node).lower()


def is_covariance_name_comparison(node):
    if not isinstance(node, ast.Compare | ast.MatchValue):
        return False
    return any(isinstance(child, ast.Constant) and child.value in ESTIMATORS_BY_NAME for child in ast.walk(node))


@pytest.mark.parametrize(
    ("detect", "code"),
    [
        (is_loss_test, "model.loss.is_least_squares"),
        (is_loss_test, "isinstance(solution.loss, PinballLoss)"),
        (is_covariance_name_comparison, "spec.name in ('CR0', 'CR1')"),
    ],
)
def test_detector_finds_violation(detect, code):
    assert detect(ast.parse(code, mode="eval").body)


def test_only_losses_and_solvers_test_loss_classes_and_flags():
    nodes = walk_source(excluded_packages=("losses", "solvers"))
    assert [f"{path}:{node.lineno}" for path, node in nodes if is_loss_test(node)] == []


def test_no_module_compares_covariance_names():
    assert [f"{path}:{node.lineno}" for path, node in walk_source() if is_covariance_name_comparison(node)] == []


def test_result_classes_import_no_numerical_layer():
    numerical_layers = ("kernels", "losses", "solvers", "covariance")
    prefixes = tuple(f"confint._src.{layer}" for layer in numerical_layers)
    imports = [
        node.module for path, node in walk_source() if path.parts[0] == "results" and isinstance(node, ast.ImportFrom)
    ]
    assert imports
    assert [module for module in imports if module.startswith(prefixes)] == []


def test_diagnostic_codes_are_unique():
    declarations = [
        node for _, node in walk_source() if isinstance(node, ast.Call) and ast.unparse(node.func) == "DiagnosticType"
    ]
    codes = [declaration.args[0].value for declaration in declarations]
    assert codes
    assert len(set(codes)) == len(codes)
