"""What only a pool of SQL connections has."""
