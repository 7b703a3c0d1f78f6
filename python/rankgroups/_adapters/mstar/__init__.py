"""The M* serving system: a start-up for its own objects, and classes that can replace them."""
