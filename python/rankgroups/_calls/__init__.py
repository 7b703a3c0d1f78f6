"""One call, from its request to the groups that it has built."""
