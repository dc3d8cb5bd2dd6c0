"""Compiling, running, saving and loading: what `quantir` exports for a model that is already quantized."""
