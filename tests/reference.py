"""Writes the API reference from the docstrings of the public modules: `python -m tests.reference FOLDER`."""

import importlib
import sys
from pathlib import Path

import pdoc

from tests.test_api import public_modules


def write(folder):
    modules = list(public_modules())
    exported = set()
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            setattr(module, name, getattr(module, name))  # pdoc does not see a name that loads lazily.
            exported.add(f"{module.__name__}.{name}")
    roots = [module for module in modules if module not in exported]  # pdoc finds the others through these.
    pdoc.render.configure(docformat="markdown")
    pdoc.pdoc(*roots, output_directory=Path(folder))


if __name__ == "__main__":
    write(sys.argv[1])
