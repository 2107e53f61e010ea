"""Thin adapters that put a session where users work."""
