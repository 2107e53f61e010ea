"""Runs in the kernel process."""
