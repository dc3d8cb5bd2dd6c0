"""Quantir plug-ins for an imaginary NPU, which has integer multipliers and a deadzone activation.

Each kind of plug-in has a module of its own, so that Quantir imports only what the work at hand needs.
"""
