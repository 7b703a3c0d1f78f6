"""Layouts, their files, and the values that users and launchers give. It needs no torch."""
