"""The ConcurrentBag: synchronous bookkeeping, with no I/O."""
