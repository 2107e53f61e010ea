"""A kernel, its store and its history. Nothing here knows of models."""
