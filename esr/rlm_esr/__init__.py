"""The state graph, and the notes that are anchored to it."""
