"""Lends connections of any kind. It knows no SQL."""
