"""The studies and benchmarks behind the figures in docs/."""
