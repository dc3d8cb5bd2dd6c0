"""A compiled model as a C library that needs only libc, libm and pthreads."""

from quantir.c_library.exporting import export

__all__ = ["export"]
