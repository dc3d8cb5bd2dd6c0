"""Forming integer contractions: finding the codes of each operand, checking them, and building the sum."""
