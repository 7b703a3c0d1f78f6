"""Runs the check-in that the Rust core decides."""
