"""Quantir's quantizer beside those of other tools, on the same models and the same data."""
