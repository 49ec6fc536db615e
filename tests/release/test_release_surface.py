"""Whatever release 0.1.0 offered is still offered. Additions are free."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import release_surface as surface
from support import HAS_ONEDNN

import onednn_ops.numpy
from onednn_ops.workspace import Operator, Workspace

PINNED = json.loads((Path(__file__).parent / "stored/surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# What a flag may come to take, with every old command line keeping its meaning.
WIDER = {"none": {"none"}, "one": {"one", "optional"}, "optional": {"optional"}, "many": {"many"}}


def broken_parameters(old, new):
    """Why some call that fitted `old` would fail on `new`, or mean something else."""
    old, new = ([[*text.split(" ", 2), None][:3] for text in side] for side in (old, new))
    unmatched, problems = dict(enumerate(new)), []
    for place, (name, kind, default) in enumerate(old):
        if kind == "KEYWORD_ONLY":
            place = next((i for i, p in unmatched.items() if p[0] == name), None)
        elif kind not in POSITIONAL:
            place = next((i for i, p in unmatched.items() if p[1] == kind), None)
        now = unmatched.pop(place, None)
        named = kind in ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
        if not now or now[1] not in (kind, "POSITIONAL_OR_KEYWORD") or (named and now[0] != name):
            problems.append(f"{name} is gone, or has moved")
        elif default not in (None, now[2]):
            problems.append(f"the default of {name} was {default}, and is {now[2]}")
    starred = any(kind == "VAR_POSITIONAL" for _, kind, _ in old)
    for name, kind, default in unmatched.values():
        if default is None and not kind.startswith("VAR"):
            problems.append(f"{name} is new and required")
        elif starred and kind in POSITIONAL:
            problems.append(f"{name} takes the place of a starred argument")
    return problems


def broken(old, new):
    problems = [f"not a {x}" for x in old.get("bases", ()) if x not in new.get("bases", ())]
    if "parameters" in old:
        problems += broken_parameters(old["parameters"], new.get("parameters", ()))
    if (fields := old.get("fields")) and new["fields"][: len(fields)] != fields:
        problems.append(f"the fields were {fields}, and are {new['fields']}")
    for name, method in old.get("members", {}).items():
        if name not in new.get("members", ()):
            problems.append(f"{name} is gone")
        elif (method is None) != (new["members"][name] is None):
            problems.append(f"{name} has changed between a method and an attribute")
        elif method is not None:
            problems += [f"{name}: {x}" for x in broken_parameters(method, new["members"][name])]
    return problems


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, d=3, c=2, *rest, e=4, **more: 0, True),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda z, b=1, *, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_the_comparison_tells_additions_from_breaks(new, fits):
    old = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert (not broken_parameters(old, surface.parameters(new))) == fits


@pytest.mark.parametrize("module", [name for name, names in PINNED["modules"].items() if names])
def test_exports(module):
    old = PINNED["modules"][module]
    new = surface.exports(module, among=old)
    assert not old.keys() - new.keys()
    assert not {name: problems for name in old if (problems := broken(old[name], new[name]))}


def test_the_namespace_has_all_of_numpy():
    """The release added no name of its own there."""
    assert set(onednn_ops.numpy.__all__) >= {*np.__all__, *PINNED["modules"]["onednn_ops.numpy"]}


@pytest.mark.parametrize("name", PINNED["objects"])
def test_returned_objects(name):
    assert not broken(PINNED["objects"][name], surface.returned(name))


def test_workspace_types():
    def is_known(name):
        with pytest.raises(TypeError if name in types else ValueError) as caught:
            Workspace().run(Operator(name, [], [], no_such_attribute=0))
        return "no_such_attribute" in str(caught.value)

    types = PINNED["workspace types"]
    assert [*filter(is_known, [*types, "NoSuchType"])] == types


@pytest.mark.parametrize("command", PINNED["commands"])
def test_flags(command):
    new = surface.options(command)
    assert not PINNED["commands"][command].keys() - new.keys()
    for flag, old in PINNED["commands"][command].items():
        takes, entry = new[flag]
        assert takes in WIDER[old["takes"]], flag
        assert not set(old["choices"]) - set(re.findall(r"[\w-]+", entry)), flag


def test_suites():
    needing_onednn = set() if HAS_ONEDNN else {"call-onednn"}
    assert not set(PINNED["suites"]) - set(surface.suites()) - needing_onednn


def test_checked_operators():
    assert not set(PINNED["checked operators"]) - set(surface.checked_operators())


@pytest.mark.parametrize("setting", PINNED["environment"])
def test_environment(setting):
    assert surface.effect(setting) == PINNED["environment"][setting]


@pytest.mark.parametrize("source", PINNED["json"])
@pytest.mark.slow
def test_json_keys(source):
    value = surface.json_of(source)
    missing = set(PINNED["json"][source]) - surface.keys(value)
    if not HAS_ONEDNN:
        missing = {key for key in missing if "onednn." not in key}
    if value.get("differences") == []:  # a CPU on which all levels agree
        missing = {key for key in missing if not key.startswith("differences[]")}
    assert not missing
