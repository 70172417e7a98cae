"""What both the conformance suites and the benchmarks need: ways to call the command, and real models."""
