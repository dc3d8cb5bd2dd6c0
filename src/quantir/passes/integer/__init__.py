"""Forming integer contractions: finding the codes of each operand, checking them, and building the sum."""

from quantir.passes.integer.contractions import form_integer_contractions

__all__ = ["form_integer_contractions"]
