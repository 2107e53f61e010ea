"""The project's graph of work, gates and evidence."""
