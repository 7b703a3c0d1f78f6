"""Everything that depends on torch's private names or on its version."""
