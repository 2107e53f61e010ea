"""How each kind of object is pickled. `choice` picks the reducer for a class."""
