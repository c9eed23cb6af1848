"""How calls and their results travel between a caller and an actor."""
