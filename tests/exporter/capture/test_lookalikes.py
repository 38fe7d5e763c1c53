"""Code that could tell what a trace gives it from what eager does. The file is right, or raises, or there is none."""

import copy
import functools
import io
import types
import warnings

import pytest
import torch

import exporter
from tests.support import assert_exports, ramp

OTHERS = [(ramp(count),) for count in (1, 2, 7)]


def helper_with_the_name_of_a_message(x):
    def info(name):
        return {"n1": 3, "n7": 5}.get(name, 1)

    return x * info(f"n{len(x)}")


def equal_objects_that_differ(x):
    class Head:
        def __init__(self, factor):
            self.factor = factor

        def __eq__(self, other):
            return True

        def __hash__(self):
            return 0

        def __call__(self, x):
            return x * self.factor

    short, long = Head(2), Head(5)
    return (long if len(x) > 5 else short)(x)


def shallow_copy(x):
    cache = types.SimpleNamespace(layers=[x.sum()])
    draft = copy.deepcopy(cache) if len(x) > 5 else copy.copy(cache)
    draft.layers[0] = draft.layers[0] + 10
    return cache.layers[0]


def duck_typing(x):
    count = (x > 2).sum() if len(x) > 5 else 0
    return x + (100 if hasattr(count, "item") else 1)


def pairs_from_one_iterator(x):
    items = iter(x.tolist())
    return x + sum(a * b for a, b in zip(items, items, strict=False))


def removal_while_iterating(x):
    items = x.long().tolist()
    for item in items:
        if item in (1, 2):
            items.remove(item)
    return x + sum(items)


def error_in_the_else_of_an_inner_try(x):
    try:
        try:
            head = x[1]
        except IndexError:
            return x + 100
        else:
            return x + head + x[6]
    except IndexError:
        return x + 200


@pytest.mark.parametrize(
    "program",
    [
        helper_with_the_name_of_a_message,
        equal_objects_that_differ,
        shallow_copy,
        duck_typing,
        pairs_from_one_iterator,
        removal_while_iterating,
        error_in_the_else_of_an_inner_try,
    ],
)
def test_it_is_converted(program):
    assert_exports(program, ramp(4), dynamic=[{0: "n"}], more=OTHERS)


def cached_and_written(x):
    zeros = functools.cache(torch.zeros)
    zeros(len(x)).add_(1)
    return x + zeros(len(x))


def written_to_memory(x):
    prompt = io.StringIO()
    prompt.write(f"{len(x)} tokens")
    return x + len(prompt.getvalue())


def iterator_used_again(x):
    items = iter(x.tolist())
    return x + max(items) + next(items, 0)


@pytest.mark.parametrize(
    ("program", "cause"),
    [(cached_and_written, "has cached"), (written_to_memory, "fixes its size"), (iterator_used_again, "used again")],
)
def test_it_is_refused(program, cause):
    with pytest.raises(exporter.CaptureError, match=cause):
        exporter.export(program, (ramp(4),), dynamic_shapes=[{0: "n"}])


def counted_warnings(x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if len(x) > 5:
            warnings.warn("long", stacklevel=1)
    return x + len(caught)


def large_int_meets_a_float(x):
    return (x.long().max() + (len(x) // 5 << 60)).item() if len(x) > 1 else 0.5


@pytest.mark.parametrize("program", [counted_warnings, large_int_meets_a_float])
def test_it_is_guarded(program):
    exported = assert_exports(program, ramp(4), dynamic=[{0: "n"}], more=OTHERS[:2])
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(ramp(7))
