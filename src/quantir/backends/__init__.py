"""Code generators that start from linalg on tensors."""
