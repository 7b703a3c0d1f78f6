"""The ways to build a plan: natively, or through torch's public calls."""
