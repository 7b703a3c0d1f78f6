"""The command line, the benchmarks and the self-test."""
