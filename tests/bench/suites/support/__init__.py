"""What several suites share, and the programs that they start."""
