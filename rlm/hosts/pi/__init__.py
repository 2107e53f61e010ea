"""`pi --rlm`: a TypeScript extension, and the Python process that does its work."""
