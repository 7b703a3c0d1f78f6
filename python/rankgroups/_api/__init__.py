"""The entry points, and what they return."""
