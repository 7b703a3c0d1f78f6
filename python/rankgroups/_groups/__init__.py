"""The groups that exist: their records, their use, and suspending and resuming them."""
