"""A new process that takes the place of a dead rank."""
