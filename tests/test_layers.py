"""Imports go one way, down the layers of docs/architecture.md."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "lpem"
LAYERS = [
    "_core errors tables",
    "data linalg",
    "blocks solve",
    "models",
    "estimators streaming",
    "inference checks",
    "io datasets",
    "report plotting",
    "fitting regression",
    "batch selection equivalents problem",
    "cli __main__",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
#: `Model.asymptotic_cov` and `Model.identifiability` are shorthands for a later layer's functions.
SHORTHANDS = {("models.base", "inference.design")}


def imported(node):
    """The modules of lpem that run-time code imports, also within functions."""
    if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "lpem":
        for alias in node.names:
            path = [*node.module.split(".")[1:], alias.name]
            is_module = SOURCE.joinpath(*path).with_suffix(".py").exists()
            yield ".".join(path if is_module else path[:-1])
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def imports():
    graph = {}
    for path in SOURCE.rglob("*.py"):
        name = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        found = set(imported(ast.parse(path.read_text(encoding="utf-8"))))
        graph[name] = {other for other in found if other and (name, other) not in SHORTHANDS}
    del graph["__init__"]
    return graph


def test_no_module_imports_a_later_layer():
    upward = [
        (name, other)
        for name, others in imports().items()
        for other in others
        if DEPTH[other.split(".")[0]] > DEPTH[name.split(".")[0]]
    ]
    assert not upward


def test_there_is_no_cycle():
    graph = imports()
    assert set(TopologicalSorter(graph).static_order()) >= set(graph)


def test_the_estimators_and_the_inference_name_no_family():
    families = ("models.chain", "models.linear", "models.general", "models.curve")
    named = [
        (name, other)
        for name, others in imports().items()
        for other in others
        if name.startswith(("estimators", "inference", "solve")) and other.startswith(families)
    ]
    assert not named
