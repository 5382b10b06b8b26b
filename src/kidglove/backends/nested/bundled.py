"""The first module that a payload's interpreter imports. It reads all the others at once, and imports them from memory.

`zipimport` would open and unmarshal each one twice, and every system call is dear where a guest runs.
"""

import gc
import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ExtensionFileLoader, ModuleSpec
    from types import CodeType, ModuleType
else:  # the same classes, without the import of `importlib`
    from _frozen_importlib import ModuleSpec
    from _frozen_importlib_external import ExtensionFileLoader

FILE = "modules.marshal"  # by each module's name, its code or the file name of an extension


class _Importer:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        with open(f"{folder}/{FILE}", "rb", buffering=0) as file:
            self._modules: dict[str, CodeType | str] = marshal.loads(file.read())

    def find_spec(self, name: str, _path: object, _target: object = None) -> ModuleSpec | None:
        found = self._modules.get(name)
        if isinstance(found, str):
            path = f"{self._folder}/{found}"
            return ModuleSpec(name, ExtensionFileLoader(name, path), origin=path)
        if found is None:
            return None
        return ModuleSpec(name, self, is_package=found.co_filename.endswith("/__init__.py"))  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        """An ordinary one will do."""

    def exec_module(self, module: "ModuleType") -> None:
        exec(self._modules.pop(module.__name__), vars(module))


def run(name: str) -> None:
    """Call that module's `main`."""
    gc.disable()  # Imports leave next to no garbage.
    sys.meta_path.insert(0, _Importer(sys.prefix))
    __import__(name)
    gc.freeze()
    gc.enable()
    sys.modules[name].main()
