"""Saves a Python namespace cell by cell, and brings it back on demand."""
