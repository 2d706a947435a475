"""Lazy imports and deferred annotations must not hide an unresolvable name."""

import inspect
import subprocess
import sys

import kbest


def iter_public_callables(module):
    for name in getattr(module, "__all__", None) or dir(module):
        value = getattr(module, name)
        if name.startswith("_") or not callable(value) or not value.__module__.startswith("kbest"):
            continue
        yield value
        if inspect.isclass(value):
            members = inspect.getmembers(value, lambda member: inspect.isfunction(member) or inspect.ismethod(member))
            yield from (member for member_name, member in members if not member_name.startswith("_"))


def test_signatures_resolve_their_annotations(public_module):
    signatures = [inspect.signature(value) for value in iter_public_callables(public_module)]
    assert any(signature.parameters for signature in signatures)


def test_import_loads_no_numpy_until_a_submodule_is_used():
    script = "import sys, kbest; assert 'numpy' not in sys.modules; kbest.tagging.build_chain"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_help_lists_no_module_with_optional_dependencies():
    assert {"HMM", "ctc", "__version__"} <= set(dir(kbest))
    assert not {"plot", "torch"} & set(dir(kbest))
