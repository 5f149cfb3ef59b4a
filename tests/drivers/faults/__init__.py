"""Faults on real servers. Time limits here only tell a hang: timing is in benchmarks/."""
