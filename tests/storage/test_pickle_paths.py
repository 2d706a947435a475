"""New pickles name only public paths, and the migration table resolves those of released ones."""

import copyreg
import io
import pickle
from pathlib import Path
from pkgutil import resolve_name

import pytest

import kbest
from kbest._pickling import versioning
from kbest._pickling.migration import MIGRATED_PATHS

PUBLIC_MODULES = {"kbest", "kbest.io.fasta"} | {
    f"kbest.{name}" for name in ("ctc", "emissions", "profile", "significance", "topology", "torch")
}
RELEASED_PICKLES = {
    f"{name} of {file.stem}": content
    for file in sorted((Path(__file__).parents[1] / "data").glob("pickles-0.[3-9]*.pickle"))
    for name, content in pickle.loads(file.read_bytes()).items()
}


def list_kbest_paths(data):
    paths = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            paths.add((module, name))
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(data)).load()
    return {(module, name) for module, name in paths if module.partition(".")[0] == "kbest"}


@pytest.mark.parametrize("name", [name for name in RELEASED_PICKLES if not name.startswith("file")])
def test_new_pickle_has_a_version_and_only_public_paths(name, monkeypatch):
    for error_type in kbest.NoPathError, kbest.InvalidInputError:  # Importing Dask registers its own reducers.
        monkeypatch.delitem(copyreg.dispatch_table, error_type, raising=False)
    if name.startswith("crf"):
        pytest.importorskip("torch")
    paths = list_kbest_paths(pickle.dumps(pickle.loads(RELEASED_PICKLES[name])))
    assert ("kbest", "restore_object") in paths
    assert not {path for path in paths if path[0] not in PUBLIC_MODULES or path[1].startswith("_")}


@pytest.mark.parametrize(("old_path", "new_path"), MIGRATED_PATHS.items())
def test_migrated_path_resolves(old_path, new_path):
    assert resolve_name(old_path) is resolve_name(new_path)


def test_pickle_of_a_later_format_is_rejected(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(versioning, "PICKLE_VERSION", versioning.PICKLE_VERSION + 1)
        data = pickle.dumps(kbest.DNA)
    with pytest.raises(ValueError, match="format version 2"):
        pickle.loads(data)
