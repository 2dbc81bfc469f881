"""`outbox demo`: the whole path on throwaway servers."""
