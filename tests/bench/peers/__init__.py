"""The contenders other than the relay, each a program of its own."""
