"""Python that a trace could get wrong without a sign: caught errors, stand-ins, identity, side effects and moments."""

import contextlib
import io
import itertools
import logging
import math
import numbers
import sys
import types
import warnings

import pytest
import torch
from torch import nn

import exporter
from tests.support import assert_exports, ramp

pytestmark = pytest.mark.filterwarnings("ignore:n=")
LAYERS = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
log = logging.getLogger(__name__)


def rows(count, shift):
    return torch.randint(-8, 9, (count, 3), generator=torch.Generator().manual_seed(count)) / 4 + shift


OTHERS = [(rows(*pair),) for pair in ((4, -3), (1, 3), (2, -3), (7, 0), (9, 3))]


def index_error_of_an_op(x):
    try:
        return x[5]
    except IndexError:
        return x[0] * 2


def division_by_zero(x):
    try:
        k = 10 // (len(x) - 1)
    except ZeroDivisionError:
        k = -1
    return x * k


def domain_error(x):
    try:
        v = math.sqrt(x.sum().item())
    except ValueError:
        v = 0.0
    return x + v


def suppressed(x):
    with contextlib.suppress(IndexError):
        x = x + x[6]
    return x


def failed_cholesky(x):
    try:
        return torch.linalg.cholesky(x[:1].T @ x[:1] + torch.eye(3) * x[0, 0])
    except torch.linalg.LinAlgError:
        return torch.eye(3)


def raise_in_a_callee_in_a_loop(x):

    def g(t):
        if t.sum() < 0:
            raise ValueError
        return t

    o = []
    for r in x:
        try:
            o.append(g(r))
        except ValueError:
            o.append(r * 0)
    return torch.stack(o)


def extreme_of_nothing(x):
    try:
        return x[x > 2].min()
    except RuntimeError:
        return x.new_zeros(())


def isinstance_in_a_helper(x):

    def h(k):
        return 2 if isinstance(k, numbers.Integral) else 3

    return x * h(len(x))


def flag_is_false(x):

    def h(flag):
        return 3 if flag is False else 4

    return x * h(x.shape[0] > 3)


def size_in_a_key(x):
    return x * {"n4": 2, "n7": 3}.get("n%d" % len(x), 5)  # noqa: UP031


def shape_as_text(x):
    return x * (2 if str(tuple(x.shape)) == "(7, 3)" else 3)


def pieces_are_a_tuple(x):
    return x * (2 if isinstance(x.split(2), tuple) else 3)


def int_or_float(x):
    k = 1 if x.sum() > 0 else 2.5
    return x * (2 if isinstance(k, int) else 3)


def number_or_tensor(x):
    k = x.sum() if x.sum() > 0 else 0
    return x * (2 if torch.is_tensor(k) else 3)


def size_in_a_message(x):
    m = f"n={len(x)}"
    print(m)
    log.info(m)
    warnings.warn(m, stacklevel=1)
    return x * 2


def chosen_list(x):
    a, b = ([1], [2])
    c = a if x.sum() > 0 else b
    c[0] = 9
    return x * a[0] + b[0]


def aliases_on_one_side(x):
    if x.sum() > 0:
        a = [1]
        b = a
    else:
        a = [1]
        b = [1]
    a[0] = 5
    return x * b[0]


def list_of_the_caller(x):

    def fill(o):
        for r in x:
            o.append(r * 2)

    o = []
    fill(o)
    return torch.stack(o)


def partition(x):
    b = [[], []]
    for r in x:
        b[int(r[0] > 0)].append(r)
    return x * len(b[0]) + len(b[1])


def stream_on_one_side(x):
    s = io.StringIO()
    if x.sum() < 0:
        s.write("abc")
    return x * len(s.getvalue())


def seeded_generator(x):
    g = torch.Generator().manual_seed(1)
    if x.sum() < 0:
        x = x + torch.rand(3, generator=g)
    return x + torch.rand(3, generator=g)


def generator_on_one_side(x):

    def gen():
        yield 2
        yield 3

    g = gen()
    if x.sum() < 0:
        next(g)
    return x * next(g)


def attribute_of_a_tensor(x):
    y = x * 1
    if x.sum() < 0:
        y.tag = 3
    return y * getattr(y, "tag", 1)


def keys_that_may_be_equal(x):
    d = {}
    d[len(x)] = 1
    d[4] = 2
    return x * len(d) + d[len(x)]


def list_before_a_write(x):
    items = x[:, 0].tolist()
    x += 1
    return torch.tensor(items)


def lazy_map(x):
    k = 1
    m = map(lambda r: r * k, x)  # noqa: C417
    k = 5
    return torch.stack(list(m))


def list_changed_under_its_loop(x):
    items = list(range(len(x)))
    for i, v in enumerate(items):
        if i + 1 < len(items):
            items[i + 1] += v
    return torch.tensor(items)


def number_that_becomes_a_tensor(x):
    t = 0
    o = []
    for r in x:
        t += r.sum()
        o.append(t)
    return torch.stack(o)


def chunks(x):
    return torch.cat([p * i for i, p in enumerate(x.chunk(3))])


def generator_of_pairs(x):

    def w(t):
        for i in range(len(t) - 1):
            yield (t[i], t[i + 1])

    s = x[0]
    for a, b in w(x):
        s = s + a * b
    return s


def endless_generator(x):

    def w():
        i = 0
        while True:
            yield i
            i += 1

    for i in w():  # noqa: B007
        x = x / 2
        if x.abs().max() < 1:
            break
    return x * i


def cycle(x):
    for k in itertools.cycle([2.0, 3.0]):
        x = x / k
        if x.abs().max() < 1:
            break
    return x


def module_by_index(x):
    return torch.stack([LAYERS[int(r.argmax())](r) for r in x])


def helper_returns_none(x):

    def h(t):
        return None if t.sum() < 0 else t.mean()

    a, b = (h(x), h(x[:, 0] - 1))
    return x + (a if a is not None else 1) + (b if b is not None else 2)


def sorted_pairs(x):
    o = sorted(zip(x[:, 0].tolist(), range(len(x)), strict=True), reverse=True)
    return x[[i for _, i in o]]


def place_of_the_largest(x):
    items = x[:, 0].tolist()
    return x[items.index(max(items))]


def copy_changed_and_changed_back(x):
    a, b = ([1], [2])
    c = a if x.sum() > 0 else b
    c.append(1)
    v = len(a)
    c.pop()
    return x * v


def id_of_a_choice(x):
    a, b = ([1], [1])
    c = a if x.sum() > 0 else b
    return x * (2 if id(c) == id(a) else 3)


def generator_under_enumerate(x):
    u = [0]

    def g():
        for r in x:
            u[0] += 1
            yield r

    for _, r in enumerate(g()):
        if r[0] < 0:
            break
    return x * u[0]


def helper_returns_from_a_loop(x):

    def h(t):
        for r in t:
            if r[0] < 0:
                return r
        return None

    y = h(x)
    return x if y is None else x + y


def unbound_and_caught(x):
    y = x.clone()
    if x.sum() > 0:
        z = y * 2
    try:
        return z
    except NameError:
        return y


def zeros_filled_with_tensors(x):
    items = [0] * len(x)
    for i in range(len(x)):
        items[i] = x[i] * 2
    return torch.stack(items)


@pytest.mark.parametrize(
    "program",
    [
        index_error_of_an_op,
        division_by_zero,
        domain_error,
        suppressed,
        failed_cholesky,
        raise_in_a_callee_in_a_loop,
        extreme_of_nothing,
        isinstance_in_a_helper,
        flag_is_false,
        size_in_a_key,
        shape_as_text,
        pieces_are_a_tuple,
        int_or_float,
        number_or_tensor,
        size_in_a_message,
        chosen_list,
        aliases_on_one_side,
        list_of_the_caller,
        partition,
        stream_on_one_side,
        seeded_generator,
        generator_on_one_side,
        attribute_of_a_tensor,
        keys_that_may_be_equal,
        list_before_a_write,
        lazy_map,
        list_changed_under_its_loop,
        number_that_becomes_a_tensor,
        chunks,
        generator_of_pairs,
        endless_generator,
        cycle,
        module_by_index,
        helper_returns_none,
        sorted_pairs,
        place_of_the_largest,
        copy_changed_and_changed_back,
        id_of_a_choice,
        generator_under_enumerate,
        helper_returns_from_a_loop,
        unbound_and_caught,
        zeros_filled_with_tensors,
    ],
)
def test_every_path_is_as_in_eager(program):
    assert_exports(program, rows(4, 3), dynamic=[{0: "n"}], more=OTHERS)


def test_a_side_that_eager_does_not_take_changes_nothing():
    settings = types.ModuleType("settings")
    settings.scale = 1.0

    def program(x):
        if x.isnan().any():
            settings.scale = 0.0
            sys.exit(1)
        return x * settings.scale

    exported = assert_exports(program, ramp(3))
    assert settings.scale == 1
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(ramp(3) * math.nan)


def test_a_loop_without_an_end_is_no_hang():
    def program(x):
        if x.sum() > 1000:
            while True:
                pass
        return x + 1

    assert_exports(program, ramp(3))


def test_code_without_source_is_named():
    exec("def program(x):\n    for _ in range(x.shape[0]):\n        x = x + 1\n    return x", namespace := {})
    with pytest.raises(exporter.CaptureError, match="source is not available"):
        exporter.export(namespace["program"], (ramp(3),), dynamic_shapes=[{0: "n"}])


def test_passes_over_nested_loops_do_not_multiply(capsys):
    def nested(x, total, depth):
        if not depth:
            print("the innermost body")
            return total + x[0]
        for _ in range(len(x)):
            total = nested(x, total, depth - 1)
        return total

    assert_exports(lambda x: nested(x, x[0], 8), ramp(1), dynamic=[[0]], more=[(ramp(2),)])
    assert capsys.readouterr().out.count("the innermost body") - 2**8 < 40
