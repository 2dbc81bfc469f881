"""Benchmarks: `python -m tests.bench --help`. Each module in suites/ registers its own."""
