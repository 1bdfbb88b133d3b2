"""Apps with functions, from tests/programs."""

import importlib.util
import sys
from types import ModuleType

from support.environment import REPO

PROGRAMS = REPO / "tests/programs"


def load(name: str) -> ModuleType:
    """Import a program afresh, so that its handles belong to no daemon yet."""
    spec = importlib.util.spec_from_file_location(name, PROGRAMS / f"{name}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
