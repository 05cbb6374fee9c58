"""Checks, benchmarks and offline compilation of every family. The `fusewright` command is its interface."""
