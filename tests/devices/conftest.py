from support.devices import unshared_device  # noqa: F401
