"""The pool's own logic, on a fake connector and a virtual clock."""
