"""Sending reads to PostgreSQL standbys that are known to be fresh enough."""
