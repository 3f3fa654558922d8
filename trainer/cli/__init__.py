"""The `train` and `eval` commands."""
