"""Observational memory: sessions that outlast the context window."""
