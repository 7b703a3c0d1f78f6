"""Turns someone else's call into ours: torch's own, DeviceMesh's and M*'s."""
