"""Imports point down the layers, and no modules import each other in a circle."""

import ast
import graphlib

import pytest

from tests.support.helpers import ROOT

# From the top. Packages that share a line do not import each other.
LAYERS = [
    "__main__",
    "_cliffwalk",
    "",
    "_checkpoint _released",
    "compat integrations",
    "_buffers",
    "_schema",
    "_samplers _batching",
    "_state",
    "_devices",
    "_checks",
    "_arrays",
    "_nesting",
    "kernels",
    "_process",
]
DEPTHS = {name: depth for depth, line in enumerate(LAYERS) for name in line.split(" ")}


def read_imports():
    """Map each module, as its path below the package, to those that it imports, at any time."""
    files = {}
    for base, folder in ((ROOT / "arraysample", "arraysample"), (ROOT, "kernels")):
        for path in (ROOT / folder).rglob("*.py"):
            files[path.relative_to(base).with_suffix("").parts] = path
    modules = {parts: parts[:-1] if parts[-1] == "__init__" else parts for parts in files}
    graph = {module: set() for module in modules.values()}
    for parts, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                assert not any(name.name.startswith("arraysample") for name in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level or not node.module.startswith("arraysample"), path
                source = (*parts[: -node.level], *(node.module.split(".") if node.module else ()))
                for name in node.names if node.level else ():
                    member = (*source, name.name)
                    graph[modules[parts]].add(member if member in graph else source)
    return graph


def check(graph):
    for module, imported in graph.items():
        for other in imported:
            own, theirs = "".join(module[:1]), "".join(other[:1])
            assert own == theirs or DEPTHS[own] < DEPTHS[theirs], f"{module} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_down():
    graph = read_imports()
    assert ("_samplers", "trees") in graph[()] and ("kernels", "cpu") in graph
    check(graph)


@pytest.mark.parametrize(
    ("module", "other", "error"),
    [
        (("_arrays", "dtypes"), ("_state", "stream"), AssertionError),
        (("_batching", "packer"), ("_samplers", "trees"), AssertionError),
        (("_samplers", "nodes"), ("_samplers", "trees"), graphlib.CycleError),
    ],
)
def test_a_wrong_import_is_caught(module, other, error):
    graph = read_imports()
    graph[module].add(other)
    with pytest.raises(error):
        check(graph)
