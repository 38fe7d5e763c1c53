"""A file that is called several times against one model that is, or else a refusal."""

import collections
import enum
import functools
import itertools
import operator
import types

import pytest
import torch
from torch import nn

import exporter
from tests.support import assert_exports, ramp

SIZES = (3, 400, 200, 7, 2)


def assert_same_calls(build, calls):
    exported, eager = exporter.export(build(), calls[0], dynamic_shapes=[{0: "n"}], verify=False), build()
    for x in calls:
        torch.testing.assert_close(exported(x), eager(x), equal_nan=True)
    return exported


def cached(make, start, is_stale=operator.gt):
    cache = types.SimpleNamespace(size=start, table=make(start) if start else None)

    def model(x):
        if cache.table is None or is_stale(x.shape[0], cache.size):
            cache.size, cache.table = x.shape[0], make(x.shape[0])
        return x * cache.table[: x.shape[0]]

    return model


def rotary(size):
    angles = torch.outer(torch.arange(size).float(), torch.tensor([1.0, 0.1]))
    return torch.cat([angles, angles], -1).cos().detach_()[:, 1]


@pytest.mark.parametrize("start", [0, 100])
class TestCaches:
    def test_a_table_by_position_is_computed_anew(self, start):
        exported = assert_same_calls(lambda: cached(rotary, start), list(map(ramp, SIZES)))
        assert not exported.model_proto.graph.output[1:]

    def test_any_table_may_be_kept_for_its_own_size(self, start):
        assert_same_calls(
            lambda: cached(lambda size: torch.arange(size) / size, start, operator.ne), list(map(ramp, SIZES))
        )

    def test_a_scale_by_the_largest_size_is_state(self, start):
        assert_same_calls(lambda: cached(lambda size: torch.ones(1) * size, start), list(map(ramp, SIZES)))

    @pytest.mark.parametrize("make", [lambda size: torch.arange(size) / size, lambda size: torch.linspace(0, 1, size)])
    def test_a_table_that_is_stretched_to_the_largest_size_is_refused(self, start, make):
        with pytest.raises(exporter.OnnxOpsError, match=r"table'.*\n +at \S*test_state_between_calls.py:\d+"):
            exporter.export(cached(make, start), ramp(3), dynamic_shapes=[{0: "n"}], verify=False)


def test_a_key_that_does_not_settle_the_table_is_not_trusted():
    cache = types.SimpleNamespace(area=-1, columns=None)

    def model(image):
        if cache.area != image.numel():
            cache.area, cache.columns = image.numel(), torch.arange(image.numel()) % image.shape[1]
        return image.flatten() + cache.columns

    with pytest.raises(exporter.OnnxOpsError):
        exporter.export(model, ramp(3, 4), dynamic_shapes=[{0: "h", 1: "w"}])


class Forgets(nn.Module):
    last = None

    def forward(self, x):
        if x.isnan().any():
            self.last = None
            return torch.zeros(())
        speed = torch.ones(()) if self.last is None else x[0] - self.last
        self.last = x[0]
        return speed


class Latches(nn.Module):
    def forward(self, x):
        y = x / 2 if getattr(self, "dazzled", False) else x
        if x.isnan().any():
            self.dazzled = True
        return y


class Swaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.back = torch.zeros(1), torch.ones(1)

    def forward(self, x):
        self.back += 1
        if x.isnan().any():
            self.front, self.back = self.back, self.front
        return x + self.front


class HangsOver(nn.Module):
    left = 0

    def forward(self, x):
        if x.isnan().any():
            self.left = 2
        elif self.left:
            self.left -= 1
        else:
            return torch.zeros_like(x)
        return x


class TurnsFloat(nn.Module):
    offset = 0

    def forward(self, x):
        y = x + isinstance(self.offset, float)
        self.offset += 0.5 if x.isnan().any() else 1
        return y + self.offset


@pytest.mark.parametrize("kind", [Forgets, Latches, Swaps, HangsOver, TurnsFloat])
def test_state_that_changes_on_a_rare_input(kind):
    rare = torch.tensor([1.0, torch.nan])
    assert_same_calls(lambda: kind().eval(), [ramp(3), ramp(4) + 2, rare, ramp(2), ramp(5) * 3, rare, ramp(1)])


@pytest.mark.parametrize("starts_shared", [False, True])
def test_state_that_shares_memory_with_what_is_written_is_refused(starts_shared):
    fast = torch.zeros(1)
    held = types.SimpleNamespace(fast=fast, slow=fast if starts_shared else torch.ones(1))

    def model(x):
        held.fast.add_(1)
        if x.max() > 500:
            held.slow = held.fast.clone() if starts_shared else held.fast
        return x + held.slow

    with pytest.raises(exporter.CaptureError, match="on the memory of another tensor"):
        exporter.export(model, ramp(3), verify=False)


@pytest.mark.parametrize("size", [None, 8])
def test_a_write_to_a_cached_result_is_refused_and_leaves_no_trace(size):
    @functools.lru_cache(size)
    def counts(length):
        return torch.zeros(length)

    with pytest.raises(exporter.CaptureError, match="has cached is then changed"):
        exporter.export(lambda x: x * (counts(1).add_(1) > 50), ramp(3))
    assert counts(1) == 0


class Other(nn.Identity):
    def forward(self, x):
        return -x


@pytest.mark.parametrize(
    "change",
    [
        lambda parts: parts[0].requires_grad_(False),
        lambda parts: setattr(parts[1], "__class__", Other),
        lambda parts: torch.set_autocast_enabled("cpu", True),
    ],
)
def test_a_side_that_is_not_taken_changes_no_setting(change):
    parts = nn.ModuleList([nn.Linear(1, 1), nn.Identity()])

    def model(x):
        if x.max() > 500:
            change(parts)
        return parts[1](x) + parts[0].weight.requires_grad + 2 * torch.is_autocast_enabled("cpu")

    exported = exporter.export(model, ramp(3), verify=False)
    assert parts[0].weight.requires_grad
    assert type(parts[1]) is nn.Identity
    assert torch.equal(exported(ramp(3)), ramp(3) + 1)


@pytest.mark.parametrize("start", [0, 8])
def test_a_table_that_is_read_from_the_wrong_end_is_rejected(start):
    model = cached(lambda size: torch.arange(size).flip(0), start)
    with pytest.raises(exporter.ValidationError, match="depend on earlier sizes"):
        exporter.export(model, ramp(3), dynamic_shapes=[{0: "n"}])


def test_a_dict_serves_as_a_cache_only_if_its_key_settles_the_entry():
    def caching(key):
        tables = {}

        def model(x):
            if key(*x.shape) not in tables:
                tables[key(*x.shape)] = torch.arange(x.shape[0]) + x.shape[1]
            return x.sum(1) + tables[key(*x.shape)]

        return model

    for key in (lambda h, w: (h, w), lambda h, w: f"{h}x{w}"):
        assert_exports(caching(key), ramp(3, 4), dynamic=[[0, 1]], more=[(ramp(3, 5),), (ramp(2, 5),)])
    with pytest.raises(exporter.CaptureError, match="tables"):
        exporter.export(caching(lambda h, w: h), ramp(3, 4), dynamic_shapes=[{0: "h", 1: "w"}], verify=False)


def test_a_side_that_is_not_taken_leaves_a_factory_and_an_enum_alone():
    class Mode(enum.Enum):
        FAST = 1

    ids = collections.defaultdict(itertools.count(1).__next__)

    def model(x):
        if x.max() > 500:
            Mode.FAST.seen = ids["rare"]
        return x

    exporter.export(model, ramp(3))
    assert not hasattr(Mode.FAST, "seen")
    assert ids["next"] == 1


def test_one_tensor_in_several_places_of_the_state():
    class Stacks(nn.Module):
        frames = ()

        def forward(self, x):
            self.frames = [*(self.frames or [x.sum()] * 3)[1:], x.sum() + 1]
            return torch.stack(self.frames)

    exported, eager = exporter.export(Stacks().eval(), ramp(3)), Stacks()
    for scale in range(4):
        assert torch.equal(exported(ramp(3) * scale), eager(ramp(3) * scale))
