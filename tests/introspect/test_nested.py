import random
from collections import OrderedDict, UserDict, deque
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import nn

from lightning_finetune.introspect.nested import (
    all_parts,
    declared_parts,
    leaves_of,
    map_attributes,
    map_batch,
    map_leaves,
    spelled,
)


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    second: object


CONTAINERS = [
    *(lambda *items, kind=kind: kind(items) for kind in (list, tuple, deque)),
    *(lambda a, b, kind=kind: kind(first=a, second=b) for kind in (dict, OrderedDict, UserDict, SimpleNamespace)),
    Pair,
    Frozen,
]


def nested(seed, leaf):
    """The same containers for the same seed."""
    draw = random.Random(seed)

    def made(depth):
        if depth == 3 or (depth and draw.random() < 0.3):
            return draw.choice([leaf(draw.randrange(100)), "text", None])
        return draw.choice(CONTAINERS)(made(depth + 1), made(depth + 1))

    return made(0)


def test_every_way_of_walking_changes_each_tensor_and_keeps_each_class():
    for seed in range(50):
        value, doubled = nested(seed, torch.tensor), repr(nested(seed, lambda number: torch.tensor(2 * number)))
        before = repr(value)
        for steps, leaf in leaves_of(value, all_parts).items():
            assert eval(spelled("value", steps)) is leaf
        assert repr(map_batch(value, lambda _, tensor: 2 * tensor)) == doubled
        assert (
            repr(map_leaves(value, lambda _, leaf: 2 * leaf if torch.is_tensor(leaf) else leaf, all_parts)) == doubled
        )
        assert repr(value) == before
        model = nn.Module()
        model.kept = value
        map_attributes(model, lambda holder, path, tensor: 2 * tensor)
        assert repr(model.kept) == doubled


def test_a_batch_keeps_what_it_shares_and_a_call_gets_new_containers():
    shared = [torch.ones(1)]
    first, second = map_batch((shared, shared), lambda _, tensor: tensor + 1)
    assert first is second is not shared
    assert map_batch(shared, lambda _, tensor: tensor) is shared
    assert map_leaves(shared, lambda _, leaf: leaf, all_parts) is not shared
    assert list(leaves_of((shared, shared), all_parts)) == [(0, 0), (1, 0)]


def test_declared_parts_leave_other_objects_closed():
    cache = SimpleNamespace(keys=torch.ones(1))
    assert leaves_of(Frozen(1, cache), declared_parts) == {("first",): 1, ("second",): cache}


@pytest.mark.parametrize("kind", [dict, MappingProxyType])
def test_a_path_is_code(kind):
    assert map_batch(kind({"image": Pair(None, torch.ones(1))}), lambda path, _: path) == {
        "image": (None, "batch['image'].second")
    }


def test_a_kept_tensor_is_named_after_the_module_that_holds_it():
    model, found = nn.Sequential(nn.Identity(), nn.Linear(1, 1, bias=False)), []
    model[0].others = [model[1], model, iter(())]
    map_attributes(model, lambda holder, path, value: found.append((holder, path)) or value)
    assert found == [("0", "0.others[2]"), ("1", "1.weight")]
