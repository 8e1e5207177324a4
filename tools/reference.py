"""Write docs/reference.md from the docstrings of the public names, and pin their signatures."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
PINNED = PAGE.parent.parent / "tests" / "contracts" / "public_api.txt"
# The public modules, and the libraries that each needs.
MODULES = {
    "arraysample": (),
    "arraysample.compat": ("torch",),
    "arraysample.integrations.torch": ("torch",),
    "arraysample.integrations.jax": ("jax",),
    "arraysample.integrations.pyg": ("torch_geometric",),
    "arraysample.integrations.ray": ("ray",),
    "arraysample.integrations.sb3": ("stable_baselines3",),
    "arraysample.integrations.torchrl": ("torchrl",),
    "arraysample.integrations.transformers": ("torch", "transformers"),
}

_INTRODUCTION = """\
# API reference

Made from the docstrings by `make reference`. The examples assume `import numpy as np` and
`from arraysample import *`. For `arraysample.compat` see [compat.md](compat.md).
"""


def parameters(function: Any) -> list[inspect.Parameter]:
    """Return the parameters as a caller sees them, without annotations."""
    if isinstance(function, type) and inspect.isfunction(function.__init__):  # A metaclass may hide them.
        function = function.__init__
    found = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]


def signature(function: Any) -> str:
    return str(inspect.Signature(parameters(function)))


def public_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods and properties that this package defines for a class, indexing included."""
    for name, member in inspect.getmembers(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        public = not name.startswith("_") or name in ("__getitem__", "__setitem__")
        # Fields are described by their class.
        if (
            public
            and owner.__module__.startswith("arraysample")
            and (callable(member) or hasattr(member, "fget"))
        ):
            yield name, member


def describe(module_name: str) -> Iterator[str]:
    """Yield a module's lines of the pinned API."""
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        obj = getattr(module, name)
        yield f"{module_name}:{name}{signature(obj)}"
        if isinstance(obj, type) and not dataclasses.is_dataclass(obj):
            for member_name, member in public_members(obj):
                yield f"{module_name}:{name}.{member_name}{signature(member) if callable(member) else ''}"


def _listed(section: re.Match[str]) -> str:
    """Turn a docstring's `Args:` or `Raises:` into a list."""
    entries = re.sub(r"\n {8}", " ", section[2])
    lead = "Raises " if section[1] == "Raises" else ""
    return re.sub(
        r"^    (?:([\w*]+): )?",
        lambda m: f"- {lead}`{m[1]}`: " if m[1] else "Returns: ",
        entries,
        flags=re.MULTILINE,
    )


def _text(obj: Any) -> str:
    """Return a docstring as Markdown, with its examples fenced."""
    doc = inspect.getdoc(obj)
    if not doc:
        raise ValueError(f"{obj} has no docstring.")
    doc = re.sub(r"^(Args|Raises|Returns):\n((?:    .*(?:\n|$))+)", _listed, doc, flags=re.MULTILINE).rstrip()
    return re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", doc, flags=re.MULTILINE)


def render() -> str:
    blocks = []
    described: dict[Any, str] = {}
    for module in map(importlib.import_module, (name for name in MODULES if name != "arraysample.compat")):
        for public in module.__all__:
            obj = getattr(module, public)
            prefix = "" if module.__name__ == "arraysample" else f"{module.__name__}."
            name = prefix.removeprefix("arraysample.integrations.") + public
            blocks += [f"## {name}", f"`{prefix}{public}{signature(obj)}`", _text(obj)]
            shared: dict[str, list[str]] = {}
            for member_name, member in public_members(obj) if isinstance(obj, type) else ():
                first = described.setdefault(member, name)
                if first != name:
                    shared.setdefault(first, []).append(f"`{member_name}`")
                    continue
                blocks += [
                    f"### `{name}.{member_name}{signature(member) if callable(member) else ''}`",
                    _text(member),
                ]
            blocks += [
                f"As in [{other}](#{other.lower().replace('.', '')}): {', '.join(names)}."
                for other, names in shared.items()
            ]
    return _INTRODUCTION + "\n" + "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    PINNED.write_text("".join(f"{line}\n" for name in MODULES for line in describe(name)), encoding="utf-8")
