"""Makes Python import a worktree's code where an editable install names the user's checkout.

Each worktree gets a copy of this file as `sitecustomize`, with a call of `install` at its end.
It runs in the project's Python, which may be as old as 3.7, and imports nothing of ours.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Redirected:
    """An import hook whose finds in the checkout are taken from the worktree instead."""

    def __init__(self, finder: Any, moved: Callable[[str], str]) -> None:
        self._finder = finder
        self._moved = moved

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def __eq__(self, other: object) -> bool:
        # Its owner may look for it in sys.meta_path.
        return other is self or other is self._finder

    def __hash__(self) -> int:
        return hash(self._finder)

    def find_spec(self, name: str, *args: Any, **options: Any) -> Any:
        spec = self._finder.find_spec(name, *args, **options)
        if spec is None:
            return None
        if not spec.has_location:
            folders = list(spec.submodule_search_locations or ())
            if any(self._moved(folder) != folder for folder in folders):
                spec.submodule_search_locations = [self._moved(folder) for folder in folders]
            return spec
        origin = self._moved(spec.origin)
        if origin == spec.origin:
            return spec
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, origin) if os.path.exists(origin) else None


def install(checkout: str, tree: str) -> None:
    def within(path: str, folder: str) -> bool:
        return (path + os.sep).startswith(os.path.join(folder, ""))

    here = os.path.dirname(__file__)
    prefixes = [os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix)]
    staying = [tree, here, *(prefix for prefix in prefixes if not within(checkout, prefix))]

    def moved(path: str) -> str:
        if not os.path.isabs(path):
            return path
        real = os.path.realpath(path)
        if within(real, tree):
            return real
        if not within(real, checkout) or any(within(real, folder) for folder in staying):
            return path
        rest = real[len(checkout) :]
        return path if "site-packages" in rest.split(os.sep) else tree + rest

    sys.path[:] = [moved(entry) for entry in sys.path if entry != here]
    for place, finder in enumerate(sys.meta_path):
        if hasattr(finder, "find_spec") and "_frozen_importlib" not in finder.__module__:
            sys.meta_path[place] = _Redirected(finder, moved)
    for name, module in list(sys.modules.items()):
        # setuptools serves namespace packages from this table, through a path hook.
        if name.startswith("__editable__"):
            for folders in getattr(module, "NAMESPACES", {}).values():
                folders[:] = map(moved, folders)
            mapping = getattr(module, "MAPPING", {})
            mapping.update({package: moved(path) for package, path in mapping.items()})

    # The Python may have a sitecustomize of its own, which this one hides.
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
