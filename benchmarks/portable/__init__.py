"""A folder that checks and times the Triton back end on a GPU machine with only torch, Triton and NumPy."""
