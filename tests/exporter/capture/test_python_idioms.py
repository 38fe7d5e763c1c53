"""Python's idioms around branches and loops: its library functions, its containers, and where it keeps state."""

import collections
import dataclasses
import functools
import gc
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from tests.support import assert_exports, requirements


class Settings:
    v = 1


class Scale:
    v = 1


SHARED = Settings()


def raise_the_shared_value():
    SHARED.v = 7


def rows(count, scale=1, shift=0):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(count)) * scale + shift


OTHERS = [(rows(count, *spread),) for count in (1, 2, 3, 9, 17) for spread in ((1, 0), (3, 1), (0.1, -1))]


def tensor_of_floats(x):
    return torch.tensor([float(r.sum()) for r in x])


def tensor_of_ints(x):
    return torch.tensor([i * i for i in range(x.shape[0])], dtype=torch.int64)


def padded_sequences(x):
    return nn.utils.rnn.pad_sequence([x[: i + 1] for i in range(len(x))], batch_first=True)


def stack_with_pop(x):
    st = []
    for r in x:
        st.append(r)
        if len(st) > 2:
            a = st.pop()
            st[-1] = st[-1] + a
    return torch.stack(st)


def repeated_list(x):
    return torch.stack([x[0]] * x.shape[0])


def window_in_a_deque(x):
    w = collections.deque([x[0]] * 3, maxlen=3)
    o = []
    for r in x:
        w.append(r)
        o.append(sum(w) / 3)
    return torch.stack(o)


def window_in_a_slice(x):
    h = []
    o = []
    for r in x:
        h.append(r)
        h = h[-3:]
        o.append(torch.stack(h).mean(0))
    return torch.stack(o)


def match_on_a_size(x):
    match x.shape[0]:
        case 1:
            return x * 2
        case 2 | 3:
            return x * 3
        case _:
            return x


def exits_through_finally(x):
    y = x.clone()
    for r in x:
        try:
            if r.sum() > 1:
                continue
            if r.sum() < -2:
                break
            y = y + r
        finally:
            y = y * 0.9
    return y


def reduced(x):
    return functools.reduce(lambda a, b: a * 0.5 + b, x)


def accumulated(x):
    return torch.stack(list(itertools.accumulate(x)))


def mapped(x):
    return torch.stack(list(map(torch.sin, x)))


def product_of_ranges(x):
    t = x.new_zeros(())
    for i, j in itertools.product(range(len(x)), range(3)):
        t = t + x[i, j] * (i - j)
    return t


def any_of_a_generator(x):
    return x * 2 if any(r.sum() > 1 for r in x) else x


def all_of_a_generator(x):
    return x * 2 if all(r.sum() < 1 for r in x) else x


def first_of_a_generator(x):
    return x * next((i for i in range(len(x)) if x[i, 0] > 0), -1)


def padded_to_a_power_of_two(x):
    return F.pad(x, (0, 0, 0, (1 << (len(x) - 1).bit_length()) - len(x)))


def common_divisor(x):
    return x * math.gcd(len(x), 6)


def sorted_sizes(x):
    a, b = sorted(x.shape)
    return x * a + b


def sum_of_bools(x):
    return x * ((len(x) > 2) + (len(x) > 4) * 2)


def binary_search(x):
    v = x[:, 0].sort().values
    lo, hi = (0, len(v))
    while lo < hi:
        mid = (lo + hi) // 2
        if v[mid] < 0:
            lo = mid + 1
        else:
            hi = mid
    return (v[:lo], torch.tensor(lo))


def first_hit_or_none(x):
    hit = None
    for r in x:
        if r.sum() > 1:
            hit = r
            break
    return x[0] * 0 if hit is None else hit


def indices_that_may_be_none(x):
    keep = [i for i in range(len(x)) if x[i, 0] > 0]
    return x[keep]


def distinct_numbers(x):
    seen = []
    for t in x.argmax(1).tolist():
        if t not in seen:
            seen.append(t)
    return torch.tensor(seen).long()


def loop_over_chunks(x):
    return torch.cat([c.softmax(0) for c in x.chunk(4)])


def loop_over_sections(x):
    return torch.cat([c.cumsum(0) for c in x.tensor_split((len(x) + 3) // 4)])


def raise_in_a_callee(x):

    def check(x):
        if x.min() < -1:
            raise ValueError("no")
        return x * 2

    try:
        return check(x)
    except ValueError:
        return -x


def record_changed_and_rebound(x):

    @dataclasses.dataclass
    class S:
        h: torch.Tensor
        n: int = 0

    s = S(x[0])
    for r in x:
        if r[0] > 0:
            s = S(s.h + r, s.n + 1)
        else:
            s.h = s.h * 0.5
    return s.h * s.n


def number_in_a_slot(x):

    class S:
        __slots__ = ("h",)

    s = S()
    s.h = 1
    if x.sum() > 0:
        s.h = 5
    return x * s.h


def attribute_of_a_class(x):
    Scale.v = 1
    if x.sum() > 0:
        Scale.v = 3
    return x * Scale.v


def attribute_of_a_function(x):

    def g():
        pass

    g.v = 1
    if x.sum() > 0:
        g.v = 3
    return x * g.v


def attribute_of_a_global(x):
    SHARED.v = 1
    if x.sum() > 0:
        raise_the_shared_value()
    return x * SHARED.v


def attribute_on_one_side(x):
    o = Settings()
    if x.sum() > 0:
        o.w = x * 2
    return x + o.w if hasattr(o, "w") else x


def attribute_over_a_default(x):
    o = Settings()
    if x.sum() > 0:
        o.v = 5
    return x * o.v


def identity_of_a_result(x):
    y = x if x.sum() > 0 else x + 1
    return y * 2 if y is x else y


def losses_that_broadcast(x):
    return F.mse_loss(x, x.flip(0)) + F.l1_loss(x, x * 2) + F.smooth_l1_loss(x, x * 3)


def size_in_a_range(x):
    return x * 2 if len(x) in range(0, 10, 3) else x


def size_as_a_key(x):
    return x * {1: 2, 2: 3}.get(len(x), 1)


def place_of_a_size(x):
    return x * [1, 2, 3, 6, 9, 17].index(len(x))


def first_bucket_that_fits(x):
    size = next(b for b in (4, 8, 16, 32) if b >= len(x))
    return F.pad(x, (0, 0, 0, size - len(x)))


def largest_by_key(x):
    return max([x[0], x[-1], x.mean(0)], key=lambda r: r.sum())


def unzipped(x):
    a, b = zip(*[(r.sum(), r.max()) for r in x])  # noqa: B905
    return torch.stack(a) + torch.stack(b)


def starred_target(x):
    first, *rest = x
    for r in rest:
        first = first * 0.5 + r
    return first


def list_of_dicts(x):
    o = [{"a": r * 2, "b": r.sum()} for r in x]
    return torch.stack([d["a"] * d["b"] for d in o])


@pytest.mark.parametrize(
    "program",
    [
        tensor_of_floats,
        tensor_of_ints,
        padded_sequences,
        stack_with_pop,
        repeated_list,
        window_in_a_deque,
        window_in_a_slice,
        match_on_a_size,
        exits_through_finally,
        reduced,
        accumulated,
        mapped,
        product_of_ranges,
        any_of_a_generator,
        all_of_a_generator,
        first_of_a_generator,
        padded_to_a_power_of_two,
        common_divisor,
        sorted_sizes,
        sum_of_bools,
        binary_search,
        first_hit_or_none,
        indices_that_may_be_none,
        distinct_numbers,
        loop_over_chunks,
        loop_over_sections,
        raise_in_a_callee,
        record_changed_and_rebound,
        number_in_a_slot,
        attribute_of_a_class,
        attribute_of_a_function,
        attribute_of_a_global,
        attribute_on_one_side,
        attribute_over_a_default,
        identity_of_a_result,
        losses_that_broadcast,
        size_in_a_range,
        size_as_a_key,
        largest_by_key,
        unzipped,
        list_of_dicts,
    ],
)
def test_it_converts(program):
    exported = assert_exports(program, rows(6), dynamic=[{0: "n"}], more=OTHERS)
    assert not requirements(exported)


def test_no_dynamic_number_is_left_in_a_class():
    exporter.export(attribute_of_a_class, (rows(6),), verify=False)
    assert type(Scale.v) is int


def iterator_in_an_attribute(x):

    class B:
        pass

    b = B()
    b.c = itertools.count(1)
    if x.sum() > 0:
        next(b.c)
    return x * next(b.c)


def set_that_one_side_adds_to(x):
    s = set()
    if x.sum() > 0:
        s.add(1)
    return x * len(s)


def key_on_one_side(x):
    d = {}
    if x.sum() > 0:
        d["a"] = x * 2
    return d.get("a", x) + (1 if "a" in d else 0)


@pytest.mark.parametrize("program", [iterator_in_an_attribute, set_that_one_side_adds_to, key_on_one_side])
def test_what_cannot_be_merged_runs_again_for_each_side(program):
    assert not requirements(assert_exports(program, rows(6, shift=5), more=[(rows(6, shift=-5),)]))


@pytest.mark.parametrize(
    ("program", "count"), [(place_of_a_size, 4), (first_bucket_that_fits, 33), (starred_target, 0)]
)
def test_an_error_of_pythons_own_is_a_guard(program, count):
    exported = assert_exports(program, rows(6), dynamic=[{0: "n"}], more=OTHERS)
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(rows(count))


def table_of_lists(x):
    d = [[0.0] * 3 for _ in range(len(x) + 1)]
    for i in range(len(x)):
        for j in range(3):
            d[i + 1][j] = max(d[i][j], d[i][j - 1]) + x[i, j].item()
    return torch.tensor(d[-1])


def test_a_write_into_an_item_of_a_dynamic_list_is_not_lost():
    with pytest.raises(exporter.CaptureError, match="a list is changed while"):
        exporter.export(table_of_lists, (rows(6),), dynamic_shapes=[{0: "n"}], verify=False)


def logs_its_progress(x):
    for step in range(len(x)):
        x = x * 0.5
        print(f"{step:3d} of {len(x):,}", "%d: %.2f" % (step, x.sum()), "{:>4}".format(step))  # noqa: UP031, UP032
    return x


def test_dynamic_numbers_can_be_formatted():
    assert_exports(logs_its_progress, rows(6), dynamic=[[0]], more=OTHERS)


def test_a_function_is_converted_in_a_process_that_froze_its_objects():
    gc.freeze()
    try:
        assert_exports(tensor_of_floats, rows(6), dynamic=[[0]], more=OTHERS)
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
