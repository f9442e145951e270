"""Stand-ins for the names that production modules import."""


class Nothing:
    def __getattr__(self, name):
        vars(self)[name] = self
        return self

    def __call__(self, *arguments, **options):
        return self


class Module:
    """A module, but for some of its names."""

    def __init__(self, module, **replaced):
        vars(self).update(vars(module), **replaced)


def replace(module, **names):
    """Raises if the product no longer has one of them."""
    for name, value in names.items():
        getattr(module, name)
        setattr(module, name, value)
