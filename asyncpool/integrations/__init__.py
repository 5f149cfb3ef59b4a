"""Glue for web frameworks, SQLAlchemy and metrics. Each module needs its own extra."""
