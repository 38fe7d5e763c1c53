"""Code that could tell what a trace gives it from what eager does. The file is right, or raises, or there is none."""

import collections
import copy
import enum
import functools
import io
import itertools
import math
import types
import warnings

import numpy as np
import pytest
import torch

import exporter
from tests.support import assert_exports, ramp

Level = enum.IntEnum("Level", "LOW HIGH")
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


def error_with_a_cause(x):
    try:
        if len(x) > 5:
            raise RuntimeError from OverflowError()
    except RuntimeError as error:
        return x * isinstance(error.__cause__, OverflowError)
    return -x


def return_cancelled_by_finally(x):
    try:
        try:
            if len(x) > 1:
                return x + 1
        finally:
            assert len(x) != 7
    except AssertionError:
        x = x * 5
    return x * 2


def raise_under_two_branches_of_a_callee(x):
    def check():
        if len(x) > 1:
            if x.max() > 5:
                raise ValueError
            x.neg()

    try:
        check()
    except ValueError:
        return -x
    return x + 1


def extended_by_what_reads_it(x):
    seen = [0]
    seen.extend(item for item in (x // 3).long().tolist() if item not in seen)
    return x + len(seen)


def late_binding(x):
    scalers = [lambda t: t * factor for factor in (2, 3)]  # noqa: B023
    return scalers[0](x) if len(x) > 5 else x


def printed_to_memory(x):
    report = io.StringIO()
    if len(x) > 5:
        print("long", file=report)
    return x + len(report.getvalue())


def own_length(x):
    class Hits:
        def __init__(self, scores):
            self.scores = scores

        def __len__(self):
            return len(self.scores)

    return (Hits(x[x > 3]) or Hits(-x)).scores.sum()


def unpacking_caught(x):
    try:
        first, second = x
    except ValueError:
        return x.diff()
    return x + first * second


def until_a_sentinel(x):
    queue = [*x.long().tolist(), 5]
    for item in iter(lambda: queue.pop(0), 5):
        x = x + item
    return x


def none_or_an_index(x):
    best = None
    for place in range(len(x)):
        if x[place] > 2 and (best is None or x[place] > x[best]):
            best = place
    return x + (best or -5)


def bool_or_tensor(x):
    flag = x.sum() > 0 if len(x) > 5 else True
    return x * (flag + flag)


def mean_of_nothing(x):
    total = 0
    for item in x[2:]:
        total = total + item
    try:
        return x + total / len(x[2:])
    except ZeroDivisionError:
        return x


def chosen_tensor_as_a_key(x):
    first, second = x.sum(), x.mean()
    return x * {first: 2, second: 3}[first if len(x) > 5 else second]


def chosen_tensor_with_an_attribute(x):
    y = x * 2
    y.scale = 5
    if len(x) > 5:
        y = y + 1
    return y * getattr(y, "scale", 1)


def chosen_layout(x):
    grid = torch.outer(x, torch.ones(2))
    return x * (grid.t() if len(x) > 5 else grid).stride(1)


def filter_that_reads_what_the_loop_writes(x):
    seen = []
    for item in filter(lambda item: item not in seen, (x // 3).long().tolist()):
        seen.append(item)
    totals = itertools.accumulate(seen)
    return x + sum(totals) + sum(totals) + next(filter(None, seen), -1)


def slices_of_a_list(x):
    items = x.tolist()
    twin = copy.copy(items)
    twin[1:-1] = [7.0, 8.0]
    del twin[:1]
    return torch.tensor(twin + items[::-2] + items[5:1:-1])


def ordered_by_tuples(x):
    items = (x // 2).tolist()
    return x + max(range(len(items)), key=lambda place: (items[place], -place))


def padded_if_it_can_be(x):
    try:
        return torch.nn.functional.pad(x[None], (2, 2), mode="reflect")
    except RuntimeError:
        return x[None]


def arithmetic_of_bits(x):
    n = len(x)
    return x + ((n * 6364136223846793005 + 1) & 15) + ~n + (-1) ** (n - 3) + math.comb(n, 2)


def flag_added_to_a_mask(x):
    is_long = len(x) > 5
    return (x > 2) + is_long, x * is_long, is_long + is_long


def sum_of_some_floats(x):
    return x + sum(item for item in x.tolist() if item > 2)


def by_getitem(x):
    class Frames:
        def __getitem__(self, place):
            if place * 2 >= len(x):
                raise IndexError(place)
            return x[place * 2 : place * 2 + 2]

    return sum(frame.sum() for frame in Frames())


def by_next(x):
    class Countdown:
        def __init__(self):
            self.left = len(x)

        def __iter__(self):
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return x[self.left]

    total = x.new_zeros(())
    for item in Countdown():
        total = total * 2 + item
    return total


def kernel_that_raises_when_empty(x):
    try:
        return x - x[x > 3].quantile(0.5)
    except RuntimeError:
        return x


def error_that_is_no_exception(x):
    class Stop(BaseException):
        pass

    def check():
        if len(x) > 1:
            x.neg()
            if len(x) > 5:
                raise Stop

    try:
        check()
    except Stop:
        return -x
    return x + 1


def bool_or_int(x):
    count = len(x) > 5 and len(x)
    return x * (3 if isinstance(count, bool) else count) + hasattr(len(x), "node")


def expanded_on_one_path(x):
    rows = x[:1].clone().expand(3) if len(x) > 5 else x[:1].repeat(3)
    rows[0] = 50
    return rows.sum()


def one_tensor_twice_in_a_list(x):
    y = x.clone()
    torch._foreach_mul_([y, y], 2.0)
    return y


def runs_and_ends(x):
    items = (x // 3).long().tolist()
    runs = [key * 10 + len(list(run)) for key, run in itertools.groupby(items)]
    head, tail = (sum(part(lambda item: item != 1, items)) for part in (itertools.takewhile, itertools.dropwhile))
    return torch.tensor([*runs, head, tail])


def read_by_finally_after_a_return(x):
    y = x.clone()
    try:
        if len(x) > 5:
            note = [1, 2]
            return y
        note = 3
    finally:
        y.add_(2 if isinstance(note, list) else 7)
    return y


def members_of_an_int_enum(x):
    level = Level.HIGH if len(x) > 5 else Level.LOW
    return x * level + isinstance(level, Level)


def own_variables(x):
    if len(x) > 5:
        slope = 3
    return x * locals().get("slope", 1)


def deep_copy_of_a_choice(x):
    shared = [1]
    twin = copy.deepcopy([shared, shared if len(x) > 5 else [1]])
    twin[0][0] = 3
    return x * twin[1][0] + shared[0]


def none_in_a_tuple(x):
    best, cut = 1.0, None
    for place, item in enumerate(x.tolist()):
        if item > best:
            best, cut = item, place
    return x if cut is None else x[:cut]


def counts_without_negatives(x):
    try:
        return torch.bincount(5 - x.long())
    except RuntimeError:
        return x.long()


def angles(x):
    ratio = 1 / x.sum().item()
    return x + math.acos(ratio) + math.tan(ratio) + math.atan2(-ratio, len(x) - 3) + -(len(x) > 5)


def name_of_an_error_is_deleted(x):
    error = 2.0
    try:
        x = x + x[5]
    except IndexError as error:  # noqa: F841
        x = -x
    try:
        return x * error
    except UnboundLocalError:
        return x


def extended_by_itself(x):
    items = x.tolist()
    items += items
    return torch.tensor([*(item * 2 for item in items), float(items.index(1.0, 1))])


def int_through_a_float(x):
    return int((x.long().max() + 2**53).item() * 1.0) % 4


def set_of_dynamic_pairs(x):
    cells = {(int(x.sum()) % k, int(x.max()) * k % 2) for k in (2, 3, 5, 7)}
    return x + len(cells) + math.copysign(1.0, (x * -0.0)[0].item() + 0.0)


def list_chosen_by_nested_branches(x):
    buckets = [[], [], [], []]
    buckets[len(x) % 4].append(1)
    nan = (x[0] * math.nan).item()
    return torch.tensor([*map(len, buckets), [nan, 2.0].count(nan)])


def mask_of_one_element(x):
    total = x.sum(0, keepdim=True)
    kept = total[total > 9]
    total[total > 9] += 4
    return kept, total * len(kept)


def sizes_that_do_not_broadcast(x):
    try:
        return x + x[1:]
    except RuntimeError:
        return -x


@pytest.mark.parametrize(
    "program",
    [
        sizes_that_do_not_broadcast,
        mask_of_one_element,
        list_chosen_by_nested_branches,
        set_of_dynamic_pairs,
        name_of_an_error_is_deleted,
        extended_by_itself,
        int_through_a_float,
        own_variables,
        deep_copy_of_a_choice,
        none_in_a_tuple,
        counts_without_negatives,
        angles,
        read_by_finally_after_a_return,
        members_of_an_int_enum,
        error_that_is_no_exception,
        bool_or_int,
        expanded_on_one_path,
        one_tensor_twice_in_a_list,
        runs_and_ends,
        by_getitem,
        by_next,
        kernel_that_raises_when_empty,
        flag_added_to_a_mask,
        sum_of_some_floats,
        bool_or_tensor,
        mean_of_nothing,
        chosen_tensor_as_a_key,
        chosen_tensor_with_an_attribute,
        chosen_layout,
        filter_that_reads_what_the_loop_writes,
        slices_of_a_list,
        ordered_by_tuples,
        padded_if_it_can_be,
        arithmetic_of_bits,
        error_with_a_cause,
        return_cancelled_by_finally,
        raise_under_two_branches_of_a_callee,
        extended_by_what_reads_it,
        late_binding,
        printed_to_memory,
        own_length,
        unpacking_caught,
        until_a_sentinel,
        none_or_an_index,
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


def scratch_array(x):
    array = np.zeros(1, np.float32)
    shift = torch.from_numpy(array)
    array[0] = 1
    return x + shift


def finalizer(x):
    class Lease:
        def __del__(self):
            pass

    lease = Lease()
    if len(x) > 5:
        lease = None
    return x + (lease is None)


def generator_used_again(x):
    items = (item for item in x)
    return x + any(items) + sum(items)


def list_changed_under_an_iterator(x):
    items = x.tolist()
    counted = enumerate(items)
    items.append(5.0)
    return x + sum(place * item for place, item in counted)


def deep_copy_of_views(x):
    whole, part = copy.deepcopy([x, x[:1]])
    whole.add_(1)
    return part


def deque_that_changes_its_length(x):
    window = collections.deque()
    for item in x.tolist():
        while window and window[-1] > item:
            window.pop()
        window.append(item)
    return x + len(window)


def cached_with_a_side_effect(x):
    calls = []
    note = functools.cache(lambda key: calls.append(0))
    note(len(x))
    note(len(x))
    return x + len(calls)


def order_of_a_set(x):
    return x + next(iter({len(x), 3}))


def record_with_two_names_in_a_loop(x):
    first = current = types.SimpleNamespace(count=0)
    for item in x:
        if item > 2:
            current = types.SimpleNamespace(count=0)
        current.count += 1
    return x + first.count


def listed_dict_changed_in_the_next_round(x):
    state, history = {"cash": 0.0}, []
    for item in x.tolist():
        if item > 2:
            state = dict(state)
        state["cash"] += item
        history.append(state)
    return torch.tensor([entry["cash"] for entry in history])


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (listed_dict_changed_in_the_next_round, "fixes its size"),
        (lambda x: x + len(str(x.long().tolist())), "fixes its size"),
        (record_with_two_names_in_a_loop, "fixes its size"),
        (cached_with_a_side_effect, "side effects"),
        (lambda x: x + len({len(x): 1} | {7: 5}), "dynamic keys"),
        (order_of_a_set, "order of a set"),
        (deque_that_changes_its_length, "fixes its size"),
        (generator_used_again, "used again"),
        (list_changed_under_an_iterator, "is changed after"),
        (deep_copy_of_views, "deep copy"),
        (scratch_array, "shares its memory"),
        (finalizer, "__del__"),
        (cached_and_written, "has cached"),
        (written_to_memory, "fixes its size"),
        (iterator_used_again, "used again"),
    ],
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
    best = -1.5
    for stamp in (x.long() + (len(x) // 5 << 60)).tolist():
        if stamp > 0:
            best = stamp
    return x * int(best % 10)


def large_int_compared_with_a_float(x):
    stamp = (x.long().max() + (len(x) // 5 << 60)).item()
    return x * (stamp > float(stamp))


def error_that_getattr_takes(x):
    class Frame:
        @property
        def sixth(self):
            if len(x) < 6:
                raise AttributeError
            return x[5]

    return x + getattr(Frame(), "sixth", 0.5)


def large_floats_as_ints(x):
    large = x.max().item() * (1 + len(x) // 5 * 2.0**61)
    return x * (int(large) == int(large + len(x) // 5 * 4096.0))


@pytest.mark.parametrize(
    "program",
    [
        large_floats_as_ints,
        error_that_getattr_takes,
        counted_warnings,
        large_int_compared_with_a_float,
        large_int_meets_a_float,
    ],
)
def test_it_is_guarded(program):
    exported = assert_exports(program, ramp(4), dynamic=[{0: "n"}], more=OTHERS[:2])
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(ramp(7))
