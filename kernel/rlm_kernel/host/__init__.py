"""Runs in the process that owns the session."""
