"""Pairs the layers of two PyTorch models."""
