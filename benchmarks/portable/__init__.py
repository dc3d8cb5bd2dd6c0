"""A folder that checks and times a GPU back end on a machine with only torch, Triton and NumPy."""
