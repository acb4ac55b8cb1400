"""The command that measures teamrunner beside its peers, and writes docs/benchmarks.md."""
