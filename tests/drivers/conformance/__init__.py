"""One suite that every driver passes on a real database. `drivers.py` says how they differ."""
