"""Makes our modules and classes stand in for Flax's, so that no other code changes meaning."""

import abc
import importlib
import pkgutil
import sys
from types import ModuleType

from jaxops._base.types import Tree


class StandIn(abc.ABC):  # noqa: B024
    """Counts instances of Flax's class of the same name as its own. A user's subclass does not."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Tree:
        if not cls.__module__.startswith("jaxops._flax."):
            return NotImplemented
        original = (base for base in cls.__mro__[1:] if base.__name__ == cls.__name__)
        return next(original, None) in other.__mro__ or NotImplemented


def share_submodules(original: ModuleType, name: str) -> None:
    """Lets `import` find each submodule of the package `original` under the package `name`."""
    for found in pkgutil.walk_packages(original.__path__, f"{original.__name__}."):
        alias = name + found.name.removeprefix(original.__name__)
        sys.modules[alias] = importlib.import_module(found.name)
    for short, module in vars(original).items():
        if isinstance(module, ModuleType):
            sys.modules.setdefault(f"{name}.{short}", module)
