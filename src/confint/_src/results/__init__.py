"""The result classes that estimators return."""
