"""Resolves the private paths in pickles of 0.2 and 0.3. Renamed attributes migrate in each class's `__setstate__`."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
lazy from pkgutil import resolve_name

# "module:name" in a released pickle, and its current path. Entries are never removed.
MIGRATED_PATHS = {
    "kbest.alphabet:Alphabet": "kbest:Alphabet",
    "kbest.building.durations:Duration": "kbest.building.migration:CountdownDuration",
    "kbest.building.durations:Step": "kbest.building.migration:CountdownStep",
    "kbest.chain:Chain": "kbest:Chain",
    "kbest.constraints:Mask": "kbest:Mask",
    "kbest.counting:Counts": "kbest:Counts",
    "kbest.hmm:Counts": "kbest:Counts",
    "kbest.hmm:HMM": "kbest:HMM",
    "kbest.lattice:CandidateNaming": "kbest.definitions.labels:LabelEncoder",
    "kbest.lattice:Lattice": "kbest:Lattice",
    "kbest.layouts:SparseTransitions": "kbest:SparseTransitions",
    "kbest.naming:Naming": "kbest.definitions.labels:LabelEncoder",
    "kbest.paths:BestPaths": "kbest:BestPaths",
    "kbest.paths:Path": "kbest:Path",
    "kbest.paths:Paths": "kbest:Paths",
    "kbest.segments:SegmentCount": "kbest:SegmentCount",
    "kbest.tying:Tying": "kbest:Tying",
    "kbest.validation:CrossValidation": "kbest:CrossValidation",
}


def create_name_resolver(module_name: str) -> Callable[[str], object]:
    """Return a module `__getattr__` that resolves the names which released pickles expect in `module_name`."""

    def resolve_migrated_name(name: str) -> object:
        if (path := MIGRATED_PATHS.get(f"{module_name}:{name}")) is None:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return resolve_name(path)

    return resolve_migrated_name


class RemovedModuleImporter:
    """Provides the modules in `MIGRATED_PATHS` that no longer exist. It comes last in `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_migrated = any(old_path.startswith(f"{name}:") for old_path in MIGRATED_PATHS)
        return ModuleSpec(name, self) if is_migrated else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = create_name_resolver(module.__name__)


def install_importer() -> None:
    sys.meta_path.append(RemovedModuleImporter())
