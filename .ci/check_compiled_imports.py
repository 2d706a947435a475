"""Check the layer order of the imports in Cython files, which import-linter cannot read."""

import re
import sys
from pathlib import Path

# A module may import from its own package, and from the layers below it.
LAYERS = [
    ["_core"],
    ["_engine.streaming"],
    ["_engine.list_viterbi", "_engine.enumeration", "_engine.forward_backward"],
    ["_engine.results", "_engine.serialization"],
    ["_engine.pathset"],
    ["_engine.kernels"],
    ["_engine.trellis"],
    ["_engine.support"],
    ["_support", "errors", "_pickling"],
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
IMPORT = re.compile(
    r"^\s*(?:from\s+(kbest[\w.]*|\.[\w.]*)\s+c?import\s+\(?\s*([\w, ]+)|c?import\s+(kbest[\w.]*))", re.M
)


def get_layer(module):
    return next((package for package in DEPTH if f"{module}.".startswith(f"kbest.{package}.")), None)


def read_imports(source):
    for package, names, module in IMPORT.findall(source.read_text("utf-8")):
        yield from [module] if module else [f"{package}.{name.strip()}" for name in names.split(",")]


def find_violations(source):
    """Yield the forbidden imports. A compiled module outside the engine may use the engine and its own package."""
    module = ".".join(source.with_suffix("").parts)
    own_layer = get_layer(module)
    if own_layer is None and source.parts[1] == "_engine":
        yield f"{source} is in no layer"
    for imported in read_imports(source):
        imported_layer = get_layer(imported)
        if own_layer is None:
            allowed = imported_layer is not None or imported.split(".")[1] == source.parts[1]
        else:
            allowed = imported_layer == own_layer or DEPTH.get(imported_layer, -1) > DEPTH[own_layer]
        if not allowed:
            yield f"{source} must not import {imported}"


if __name__ == "__main__":
    violations = [
        violation
        for source in sorted(Path("kbest").rglob("*.p[xy][xdi]"))
        if source.suffix != ".pyi"
        for violation in find_violations(source)
    ]
    sys.exit("\n".join(violations) or 0)
