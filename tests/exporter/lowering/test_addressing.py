import pytest
import torch
import torch.nn.functional as F

import exporter
from tests.support import assert_exports, ramp


def in_memory(x):
    return x.as_strided((x.numel(),), (1,))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.roll(1, 1),
        lambda x: 2**x,
        lambda x: F.logsigmoid(x),
        lambda x: F.batch_norm(x, torch.zeros(2), torch.ones(2)),
        lambda x: F.dropout(x[:], training=False),
        lambda x: x.cumsum(1),
        lambda x: x.sort(1).values,
        lambda x: x.softmax(1),
    ],
)
def test_a_result_has_eagers_layout_where_fake_tensors_give_another(make):
    def program(x):
        results = make(x.permute(2, 0, 1)), make(x.permute(2, 0, 1))  # the second is recalled, not worked out
        return [(in_memory(result), torch.tensor(result.stride())) for result in results]

    assert_exports(program, ramp(2, 3, 4) / 8)


def test_dynamic_strides_and_offsets():
    def program(x):
        y = x.contiguous(memory_format=torch.channels_last)[1:, :, 1:]
        window = y.as_strided((y.shape[0], y.shape[2]), (y.stride(0), y.stride(2)), y.storage_offset() + 1)
        return window, y.stride(0), y.storage_offset()

    assert_exports(program, ramp(3, 2, 4, 2), dynamic=[[0, 2]], more=[(ramp(5, 2, 3, 2),)])


def test_indices_are_built_in_the_graph():
    exported = assert_exports(lambda x: x.as_strided((300, 300), (1, 2)), ramp(1000))
    assert sum(value.const_value.size for value in exported.model.graph.initializers.values()) < 1000


def test_another_dtype_reads_the_same_memory():
    assert_exports(lambda x: x.t().view(torch.int32).as_strided((3,), (2,), 1), ramp(2, 4))
    assert_exports(lambda x: x.t().imag.as_strided((3,), (3,)), torch.randn(2, 3, dtype=torch.complex64))


def test_an_input_with_gaps_is_read_where_it_has_elements():
    exported = exporter.export(lambda x: x.as_strided((2,), (6,)), (ramp(3, 4)[:, ::2],), verify=False)
    assert exported(ramp(3, 4)[:, ::2]).tolist() == [1, 7]


@pytest.mark.parametrize("example", [ramp(3, 4)[:, ::2], ramp(12)[:2]])
def test_memory_that_the_file_never_receives_is_refused(example):
    with pytest.raises(exporter.UnsupportedError, match="outside the elements"):
        exporter.export(lambda x: x.as_strided((4,), (1,)), (example,))


def test_a_weight_is_read_beyond_its_own_elements():
    model = torch.nn.Module()
    model.register_buffer("row", ramp(3, 4)[1])
    assert_exports(lambda x: model.row.as_strided((3,), (4,), 1) + x, ramp(3))


def test_an_empty_diagonal_keeps_the_storage_offset():
    assert_exports(lambda x: x[1:].diagonal(5).as_strided((3,), (1,)), ramp(4, 5))
