"""Solvers that minimize a loss over the rows, or report why no minimum exists."""
