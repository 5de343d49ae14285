"""Errors, array types and array operations that all packages use."""
