"""What the commands, scripts and tests share: local ranks, checked sums and tables."""
