"""Matmuls, convolutions and attention, in the forms that matrix instructions compute."""
