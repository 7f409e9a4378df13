"""Everything in a public `__all__` has a docstring that serves in `help()`."""

import functools
import importlib
import inspect
import re

import attrs
import pytest

import raycluster_sdk

MODULES = ["", ".autoscale", ".blocking", ".compat", ".events", ".extending", ".testing"]
MODULES += [".kuberay", ".blocking.kuberay"]
# Users get these from a `Cluster`, and never construct them.
HANDED_OUT = ("Job", "EventStream")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith(raycluster_sdk.__name__)


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def public_names():
    """Each class, method, property and function, with its docstring and what that must name."""
    for suffix in MODULES:
        module = importlib.import_module(raycluster_sdk.__name__ + suffix)
        for thing in filter(is_ours, (getattr(module, name) for name in module.__all__)):
            if inspect.isfunction(thing):
                yield thing.__qualname__, thing.__doc__, parameters(thing)
            elif inspect.isclass(thing):
                yield from class_and_members(thing)


def class_and_members(kind):
    label = f"{kind.__module__.removeprefix('raycluster_sdk.')}.{kind.__name__}"
    init = vars(kind).get("__init__")
    if attrs.has(kind):
        own = [each for each in attrs.fields(kind) if not each.inherited]
        arguments = [each.name for each in own if not each.name.startswith("_")]
    else:
        arguments = parameters(init) if is_ours(init) and kind.__name__ not in HANDED_OUT else []
    doc = vars(kind).get("__doc__")
    if doc and is_ours(init):
        doc += init.__doc__ or ""
    yield label, doc, arguments
    for base in filter(is_ours, kind.__mro__):
        for name in (name for name in vars(base) if not name.startswith("_")):
            member = getattr(kind, name)
            if isinstance(member, property | functools.cached_property):
                yield f"{label}.{name}", inspect.getdoc(member), []
            elif inspect.isroutine(member):
                yield f"{label}.{name}", inspect.getdoc(member), parameters(member)


def omissions(doc, names):
    """A parameter counts where it has an entry of its own, or is named in backticks."""
    if not doc:
        return ["a docstring"]
    return [name for name in names if not re.search(rf"^\s*\**{name}\b.*:|`\**{name}\b", doc, re.M)]


def test_every_public_name_is_documented_with_its_parameters():
    found = {label: omissions(doc, names) for label, doc, names in public_names()}
    assert {"cluster.cluster.Cluster.submit", "run_on_cluster"} <= found.keys()
    lacking = [f"{label} lacks {', '.join(names)}" for label, names in found.items() if names]
    assert not lacking, "\n".join(lacking)


@pytest.mark.parametrize(
    ("doc", "missing"),
    [
        (None, ["a docstring"]),
        ("Stops a node.", ["node"]),
        ("Stops `node`.", []),
        ("Stops it.\n\nArgs:\n    node: Its name.", []),
    ],
)
def test_what_counts_as_an_omission(doc, missing):
    assert omissions(doc, ["node"]) == missing
