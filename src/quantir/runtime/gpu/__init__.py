"""Running a program on a GPU through IREE's runtime, which is imported only once a device is asked for."""

from quantir.runtime.gpu.devices import DRIVERS, Device, find_devices

__all__ = ["DRIVERS", "Device", "find_devices"]
