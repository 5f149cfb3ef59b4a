"""Replicas, on a real primary with two standbys."""
