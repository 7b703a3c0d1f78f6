"""Reads layout files."""
