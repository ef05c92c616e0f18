"""Makes `vllm` and its modules other names for Lockstep's, under `lockstep as-vllm`."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

import lockstep

VERSION = "0.32.0"
"""The vLLM whose interfaces Lockstep follows. Programs choose their calls by it."""


def _own_name(name: str) -> str:
    return "lockstep" + name.removeprefix("vllm")


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith("vllm.") and find_spec(_own_name(name))
        return ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_own_name(module.__name__))


def install() -> None:
    """For the `vllm` package to call as it is imported."""
    sys.meta_path.insert(0, _Aliases())
    vars(sys.modules["vllm"]).update(
        __version__=VERSION,
        __version_tuple__=tuple(map(int, VERSION.split("."))),
        __all__=lockstep.__all__,
        __getattr__=lambda name: getattr(lockstep, name),
    )
