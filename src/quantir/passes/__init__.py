"""Passes. Each is a function of a module and the options, and changes the module in place."""
