"""Benchmarks. Each module that has a `main` is run by a `make bench...` target."""
