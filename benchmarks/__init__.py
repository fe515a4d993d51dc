"""Commands that produce the figures in docs/benchmarks.md."""
