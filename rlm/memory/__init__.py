"""Observations, raw history and notes."""
