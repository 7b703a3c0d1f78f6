"""What a job shows of its start-up to someone outside it."""
