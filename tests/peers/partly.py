"""Imports some modules of the frameworks' wheels for real, and stubs for all their others."""

import contextlib
import functools
import importlib.machinery
import sys


class Stub(type):
    """Serves as a value, a function, a decorator or a base class. What derives from it is an ordinary class."""

    def __getattr__(cls, name):
        if name.startswith("__") or "is_stub" not in vars(cls):
            raise AttributeError(name)
        setattr(cls, name, stub(name))
        return getattr(cls, name)

    def __call__(cls, *args, **kwargs):
        if "is_stub" not in vars(cls):
            return super().__call__(*args, **kwargs)
        is_decorating = len(args) == 1 and callable(args[0]) and "is_stub" not in getattr(args[0], "__dict__", ())
        return args[0] if is_decorating else stub(cls.__name__)

    def __getitem__(cls, key):
        return cls

    def __bool__(cls):
        return "is_stub" not in vars(cls)

    def __iter__(cls):
        return iter(())


def stub(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Stub(name, (), {"is_stub": True})


class Importer:
    """`roots` maps each top-level package to the folder that holds it, or to None if all of it is a stub.

    The modules in `real`, and those below them, are the wheel's. `fakes` gives others some of their names.
    """

    def __init__(self, roots, real, fakes):
        self.roots = roots
        self.real = tuple(real)
        self.fakes = fakes

    def owns(self, name):
        return name.partition(".")[0] in self.roots

    def is_real(self, name):
        return any(name == real or name.startswith(f"{real}.") for real in self.real)

    def find_spec(self, name, path, target=None):
        if not self.owns(name):
            return None
        if self.is_real(name):
            return importlib.machinery.PathFinder.find_spec(name, path)
        spec = importlib.machinery.ModuleSpec(name, self, origin="stub", is_package=True)
        if root := self.roots[name.partition(".")[0]]:
            spec.submodule_search_locations.append(str(root.joinpath(*name.split("."))))
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if self.is_real(f"{module.__name__}.{name}"):  # So that `from package import module` finds it.
                raise AttributeError(name)
            return stub(name)

        module.__getattr__ = functools.cache(attribute)
        vars(module).update(self.fakes.get(module.__name__, {}))

    @contextlib.contextmanager
    def installed(self):
        saved = {name: sys.modules.pop(name) for name in list(sys.modules) if self.owns(name)}
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name in list(filter(self.owns, sys.modules)):
                del sys.modules[name]
            sys.modules.update(saved)
