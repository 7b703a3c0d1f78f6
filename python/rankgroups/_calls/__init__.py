"""One call, from its request to its registered groups."""
