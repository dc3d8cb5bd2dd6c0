"""Running a program of Triton kernels. It needs torch, Triton and NumPy, and no native code of ours."""
