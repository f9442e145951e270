"""Reads torch_npu's published sources, which cannot be imported without CANN."""

import ast
import inspect

from support.late_device import library


class TorchNpu:
    """The Python sources in a wheel."""

    def __init__(self, wheel):
        self._folder = library.published(wheel) / "torch_npu"

    def text(self, path):
        return (self._folder / path).read_text()

    def defined(self, path, name):
        body = ast.parse(self.text(path)).body
        return [node for node in body if getattr(node, "name", None) == name]

    def exported(self, name):
        """The definition of torch_npu.npu.<name>."""
        for node in ast.parse(self.text("npu/__init__.py")).body:
            if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
                return self.defined(f"npu/{node.module}.py", name)[-1]
        return self.defined("npu/__init__.py", name)[-1]

    def signature(self, name):
        node = self.exported(name)
        is_class = isinstance(node, ast.ClassDef)
        if is_class:
            node = next(n for n in node.body if getattr(n, "name", "") in ("__new__", "__init__"))
        scope = {}
        exec(f"def copy({ast.unparse(node.args)}): pass", scope)
        parameters = list(inspect.signature(scope["copy"]).parameters.values())
        return inspect.Signature(parameters[is_class:])

    def formats(self):
        (enum,) = self.defined("npu/_format.py", "Format")
        members = [node for node in enum.body if isinstance(node, ast.Assign)]
        return {node.targets[0].id: ast.literal_eval(node.value) for node in members}
