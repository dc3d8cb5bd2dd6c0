"""Importers. Each translates a model into one function of torch and quantir ops, and optimizes nothing."""
