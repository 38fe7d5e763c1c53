"""Where the table of gaps blames eager or a tie, that is checked against a reference that has neither fault."""

import pytest
import torch

import exporter
from tests.conformance.gaps import EAGER_IS_OFF, GAPS, TIES
from tests.conformance.judging import SAMPLES, SEED, TOLERANCES, dtype_of
from tests.conformance.samples import draw

pytestmark = pytest.mark.sweep


def cells(reason):
    gaps = [gap for gap in GAPS if reason in gap.reason]
    found = {(name, column) for gap in gaps for name in gap.operators.split() for column in gap.columns.split()}
    return sorted(cell for cell in found if "/" not in cell[1])


def results(name, column):
    for _, module, inputs in draw(name, dtype_of(column), SAMPLES, SEED):
        yield module, inputs, exporter.export(module, inputs, verify=False)(*inputs)


@pytest.mark.parametrize(("name", "column"), cells(EAGER_IS_OFF))
def test_the_file_agrees_with_float64(name, column):
    limit = TOLERANCES[dtype_of(column)]
    for module, inputs, actual in results(name, column):
        reference = module(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs))
        torch.testing.assert_close(actual.double(), reference, rtol=limit, atol=limit)


@pytest.mark.parametrize(("name", "column"), cells(TIES))
def test_the_values_are_eagers_and_each_index_points_at_its_value(name, column):
    for module, (x,), found in results(name, column):
        values, indices = found.values() if isinstance(found, dict) else found
        assert torch.equal(values, module(x)[0])
        for axis in range(x.ndim):  # the sample keeps its dim to itself
            places = indices if indices.ndim == x.ndim else indices.unsqueeze(axis)
            fits = all(size == x.shape[other] for other, size in enumerate(places.shape) if other != axis)
            if (
                fits
                and places.max() < x.shape[axis]
                and torch.equal(x.gather(axis, places).flatten(), values.flatten())
            ):
                break
        else:
            assert x.ndim == 0
