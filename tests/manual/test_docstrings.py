"""The public interface has NumPy-style docstrings, and their examples pass."""

import doctest
import inspect
from functools import cached_property

import numpy as np
import pytest

import kbest


@pytest.fixture
def public_objects(public_module):
    """The module's public functions and classes, and the first definition of each public member, by path."""
    objects = {}
    for name in public_module.__all__:
        value = getattr(public_module, name)
        if inspect.isfunction(value) or inspect.isclass(value):
            objects[name] = value
        for base in reversed(getattr(value, "__mro__", ())):
            if base.__module__.startswith("kbest"):
                objects |= {
                    f"{name}.{key}": getattr(base, key)
                    for key in list_public_members(base)
                    if f"{name}.{key}" not in objects
                }
    assert objects
    return objects


def list_public_members(cls):
    member_types = (type(list_public_members), classmethod, staticmethod, property, cached_property)
    return [name for name, member in vars(cls).items() if isinstance(member, member_types) and not name.startswith("_")]


def test_docstrings_describe_every_parameter(public_objects):
    missing = []
    for path, value in public_objects.items():
        docstring = inspect.getdoc(value) or ""
        parameters = list(inspect.signature(value).parameters) if callable(value) else []
        if not docstring:
            missing.append(path)
        elif not inspect.isclass(value) or "\nParameters\n" in docstring:
            missing += [
                f"{path}: {name}"
                for name in parameters
                if name != "self" and not name.startswith("_") and name not in docstring
            ]
    assert missing == []


def test_docstring_examples_pass(public_objects, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    for docstring, path in {value.__doc__ or "": path for path, value in public_objects.items()}.items():
        runner.run(doctest.DocTestParser().get_doctest(docstring, {"np": np, "kbest": kbest}, path, None, None))
    assert runner.failures == 0
