"""The OpInfo samples of PyTorch."""
