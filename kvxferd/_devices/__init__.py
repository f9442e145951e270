"""Where an engine's tensors are, and the devices and streams that work on them."""

from kvxferd._devices.array import Array
from kvxferd._devices.device import CPU, Device
from kvxferd._devices.lookup import describe, open_device, resolve_stream

__all__ = ["CPU", "Array", "Device", "describe", "open_device", "resolve_stream"]
