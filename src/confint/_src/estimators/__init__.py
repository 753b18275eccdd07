"""Public estimators: functions that validate arguments and connect the data, solver and result layers."""
