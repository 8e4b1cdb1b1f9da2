"""Benchmarks. The Makefile runs most of them, and `python -m benchmarks.NAME` any that has a `main`."""
