"""Lets scripts that import `nvfuser` or `nvfuser_direct` run unchanged."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from packaging.version import Version

from meshfuser._frontends.nvfuser.versions import CLASS_API, DIRECT_API, VersionString

__all__ = ["install"]


def _register(name: str, contents: dict[str, Any]) -> ModuleType:
    module = sys.modules[name] = ModuleType(name, "An alias of meshfuser.")
    vars(module).update(contents, __spec__=ModuleSpec(name, None, is_package=True), __path__=[], _is_meshfuser=True)
    return module


def install() -> None:
    """Registers both module names, with their submodules, in this process only."""
    ours = sys.modules["meshfuser"]
    releases = {"nvfuser": VersionString(CLASS_API), "nvfuser_direct": VersionString(DIRECT_API)}
    for name in releases:
        if name in sys.modules and not hasattr(sys.modules[name], "_is_meshfuser"):
            raise RuntimeError(f"the real {name} is already imported. Call meshfuser.compat.install() before that")
    for name, release in releases.items():
        if name in sys.modules:
            continue
        public = {member: getattr(ours, member) for member in ours.__all__ if member not in ("compat", *ours._LAZY)}
        public |= {"__version__": release, "version": lambda release=release: release}
        if name == "nvfuser":
            public["FusionDefinition"] = type("FusionDefinition", (ours.FusionDefinition,), {"_is_class_api": True})
        public["_C"] = _register(f"{name}._C", public)
        public[f"{name}_version"] = _register(f"{name}.{name}_version", {"Version": Version, "__version__": release})
        _register(name, public)
        sys.modules.update({f"{name}.{child}": x for child, x in public.items() if isinstance(x, ModuleType)})
