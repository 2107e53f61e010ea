"""The functions that cells call. They run in the kernel, where the objects and the types are."""
