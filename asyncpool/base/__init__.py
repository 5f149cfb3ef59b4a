"""The plain types and interfaces that every other layer uses."""
