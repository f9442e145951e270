"""SGLang imports its kernels even where it uses none. Each of these raises if it is called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built for this CPU")

    return absent
