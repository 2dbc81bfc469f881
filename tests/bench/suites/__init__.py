"""Every module here is imported, and registers benchmarks with `@benchmark`."""
