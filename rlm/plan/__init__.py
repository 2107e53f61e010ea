"""Workstreams: plan once, and execute batch by batch on a clean fork."""
