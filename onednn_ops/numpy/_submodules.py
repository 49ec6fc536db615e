"""Makes `import onednn_ops.numpy.linalg` give NumPy's own module, at any depth."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "onednn_ops."


class _Aliases:
    """A finder and its loader."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        ours = name.startswith(f"{PACKAGE}numpy.")
        if ours and importlib.util.find_spec(name.removeprefix(PACKAGE)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Returning NumPy's module here would have its __spec__ overwritten."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(name.removeprefix(PACKAGE))


def install() -> None:
    # First, or the path finder would run NumPy's nested modules a second time under our name.
    sys.meta_path.insert(0, _Aliases())
