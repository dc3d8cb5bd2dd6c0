"""Rewriting scalar ops in terms of those that a CPU has. `rewrites.py` is the entry."""
