"""The check for related rows: subjects, copies and time series, as far as their content shows."""
