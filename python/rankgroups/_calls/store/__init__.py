"""Finds, opens and uses torch's stores."""
