"""Formulas and expressions: parsing, evaluation, transforms and differentiation."""
