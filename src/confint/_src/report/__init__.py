"""Rendering of results as text, Markdown, HTML, LaTeX, JSON, CSV, data frames and plots."""
