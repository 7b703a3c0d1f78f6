"""Compiles and loads the C++ modules."""
