import concurrent.futures
import dataclasses
import gc
import json

import numpy as np
import pytest
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.testing import assert_close

import exporter
from exporter.files.saving import save_model
from exporter.interface.metadata import METADATA_KEY, Assumption, Axis, Interface, Port
from exporter.runtime.live_placement import live_placement
from exporter.runtime.runner import Runner
from tests.onnx_files import adder, model_from


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def provider(request):
    with torch.device(request.param):
        yield request.param


def ports(*names):
    return tuple(map(Port, names))


def difference(interface=None):
    return model_from("g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { y = Sub(a, b) }", interface)


def accumulator():
    """total += x; x *= 2; return total"""
    text = """g (float[2] x, float[2] total) => (float[2] y, float[2] "x.updated", float[2] "total.updated") {
        "total.updated" = Add(total, x)  y = Identity("total.updated")  "x.updated" = Add(x, x)
    }"""
    interface = Interface(ports("x"), ports("y"), mutated_inputs=("x",), state=ports("total"))
    return model_from(text, interface, total=np.array([10, 20], np.float32))


def test_a_file_from_another_exporter_takes_inputs_by_position_or_name(tmp_path, provider):
    save_model(difference(), tmp_path / "m.onnx")
    run = exporter.load(tmp_path / "m.onnx", provider)
    a, b = torch.randn(2, 3, 2)
    for result in (run(a, b), run(b=b, a=a), run(a, b=b.cpu().numpy())):
        assert_close(result, a - b)
    assert repr(run) == f"<Runner on {provider}: (a: float32[n, 2], b: float32[n, 2]) -> y>"


def test_inputs_of_any_layout(provider):
    run, b = Runner(difference(), provider), torch.randn(3, 2)
    negated = torch.randn(3, 2, dtype=torch.complex64).conj().imag
    for a in (
        torch.randn(2, 3).T,
        torch.randn(5, 2)[2:],
        torch.randn(2).expand(3, 2),
        negated,
        b.clone().requires_grad_(),
    ):
        assert_close(run(a, b), (a - b).detach())
    assert run(b[:0], b[:0]).shape == (0, 2)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "uint8", "int32", "uint64", "float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2"],
)
def test_every_dtype_crosses_the_boundary(provider, dtype, shape):
    x = (torch.rand(shape) * 3).floor().to(getattr(torch, dtype))
    name = from_torch_dtype(x.dtype).name.lower()
    y = Runner(model_from(f"g ({name}[] x) => ({name}[] y) {{ y = Identity(x) }}"), provider)(x)
    assert y.dtype == x.dtype
    assert_close(y.double(), x.double())


def test_inputs_are_bound_without_a_copy(provider, monkeypatch):
    import onnxruntime as ort

    bound, bind = [], ort.IOBinding.bind_ortvalue_input
    monkeypatch.setattr(
        ort.IOBinding, "bind_ortvalue_input", lambda *args: (bound.append(args[2].data_ptr()), bind(*args))
    )
    a, b = torch.randn(3, 2), torch.randn(3, 2)
    Runner(difference(), provider)(a, b)
    assert bound == [a.data_ptr(), b.data_ptr()]


def test_results_own_their_memory(provider):
    text = "g (float[2] x) => (float[2] x, float[2] w, float[2] a, float[2] b) { a = Add(x, w)  b = Identity(a) }"
    run, x = Runner(model_from(text, w=np.ones(2, np.float32)), provider), torch.zeros(2)
    first = run(x)
    for result in first:
        result += 5
    second = run(x)
    del run
    gc.collect()
    assert [result[0].item() for result in (x, *first, *second)] == [0, 5, 6, 6, 6, 0, 1, 1, 1]


def test_inputs_are_written_back_and_buffers_are_carried(provider):
    run, storage = Runner(accumulator(), provider), torch.tensor([1.0, 0, 2, 0])
    run(storage[::2]).zero_()
    assert run(storage[::2]).tolist() == [13, 26]
    assert storage.tolist() == [4, 0, 8, 0]
    run.state["total"].zero_()
    assert run.state["total"].tolist() == [13, 26]
    run.reset()
    assert run(torch.ones(2)).tolist() == [11, 21]


def test_run_and_a_failed_call_leave_the_state_alone(provider):
    run, x = Runner(accumulator(), provider), torch.ones(2)
    assert run.run({"x": x})["x.updated"].tolist() == [2, 2]
    for bad in (torch.ones(3), np.ones(2, np.float32), torch.ones(1).expand(2)):
        with pytest.raises(exporter.InvalidInputError):
            run(bad)
    assert (x.tolist(), run.state["total"].tolist()) == ([1, 1], [10, 20])


def test_a_mutated_input_that_shares_memory_with_another_is_refused():
    text = 'g (float[2] a, float[2] b) => (float[2] "a.updated") { "a.updated" = Add(a, b) }'
    run, x = Runner(model_from(text, Interface(ports("a", "b"), (), mutated_inputs=("a",))), "cpu"), torch.ones(4)
    with pytest.raises(exporter.InvalidInputError, match="input 'b' shares its memory"):
        run(x[:2], x[1:3])
    run(x[:2], x[2:])
    assert x.tolist() == [2, 2, 1, 1]


def test_complex_tensors_and_numbers(provider):
    text = "g (float[3, 2] z, float k) => (float[3, 2] y, int64 n) { y = Mul(z, k)  n = Size(z) }"
    interface = Interface((Port("z", "complex"), Port("k", "number")), (Port("y", "complex"), Port("n", "number")))
    z = torch.randn(3, dtype=torch.complex64).conj()
    y, n = Runner(model_from(text, interface), provider)(z, 2.5)
    assert_close(y, z * 2.5)
    assert n == 6
    assert isinstance(n, int)


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


def nested():
    pair = {"dict": [["left", {"port": "a"}], ["right", {"port": "b"}]]}
    arguments = {"tuple": [{"tuple": [pair]}, {"dict": [["scale", {"constant": 2}]]}]}
    results = {"dict": [["out", {"list": [{"port": "y"}, {"constant": None}]}]]}
    return Runner(difference(Interface(ports("a", "b"), ports("y"), arguments=arguments, results=results)), "cpu")


def test_calls_nested_like_the_example():
    run, (a, b) = nested(), torch.randn(2, 3, 2)
    for result in (run({"right": b, "left": a}, scale=2), run(Pair(a, b)), run(a, b), run(b=b, a=a)):
        assert_close(result, {"out": [a - b, None]})
    with pytest.raises(exporter.InvalidInputError, match="fixed to 2 by the export, but this call has 3"):
        run(Pair(a, b), scale=3)
    with pytest.raises(exporter.InvalidInputError, match=r"args\[0\]\['right'\] is missing"):
        run({"left": a})


X = torch.ones(3, 2)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, "missing input 'b'; the model's inputs are 'a', 'b'"),
        ((X, X, X), {}, "got 3 inputs, but the model takes 2"),
        ((X,), {"c": X}, "the model has no input 'c'"),
        ((X, X), {"a": X}, "both by position and by name"),
        ((X, X.double()), {}, r"'b' has the wrong dtype: expected float32\[n, 2\], got float64\[3, 2\]"),
        ((X, X.T), {}, "'b' has the wrong shape"),
        ((X, X[0]), {}, "'b' has the wrong shape"),
        ((X, X[:2]), {}, "axis 'n' has size 3 in input 'a' but 2 in 'b'"),
        ((X.repeat(3, 1),) * 2, {}, "has size 9; the model was exported for sizes from 1 to 8"),
        ((X, None), {}, "must be a tensor of"),
        ((X, X.to_sparse()), {}, "must be a dense tensor"),
        ((X, X.to("meta")), {}, "must be a dense tensor"),
    ],
)
def test_bad_inputs(args, kwargs, message):
    run = Runner(difference(Interface(ports("a", "b"), ports("y"), axes=(Axis("n", 1, 8),))), "cpu")
    with pytest.raises(exporter.InvalidInputError, match=message):
        run(*args, **kwargs)


@pytest.mark.filterwarnings("error")
def test_sizes_that_break_a_relation_or_an_assumption():
    text = 'g (float[n] a, float["2*n"] b) => (float[] y) { y = Concat<axis = 0>(a, b) }'
    even = Assumption("n % 2 == 0", "model.py:3")
    run = Runner(
        model_from(text, Interface(ports("a", "b"), ports("y"), axes=(Axis("n"),), assumptions=(even,))), "cpu"
    )
    assert len(run(torch.ones(2), torch.ones(4))) == 6
    with pytest.raises(exporter.InvalidInputError, match="has size 5, but must have 4"):
        run(torch.ones(2), torch.ones(5))
    with pytest.warns(UserWarning, match=r"assumed n % 2 == 0 \(at model.py:3\)") as caught:
        run(torch.ones(3), torch.ones(6))
    assert caught[0].filename == __file__


def test_failures_inside_onnx_runtime_are_short_and_typed(capfd):
    run = Runner(model_from("g (float[2] x, int64 i) => (float y) { y = Gather(x, i) }"), "cpu")
    with pytest.raises(exporter.ProviderError, match=r"cannot run the model on CPU: .*out of data bounds") as caught:
        run(torch.ones(2), 7)
    assert ".cc" not in str(caught.value)
    with pytest.raises(exporter.ProviderError, match=r"cannot load the model on CPU: .*Mystery"):
        Runner(model_from("g (float x) => (float y) { y = local.Mystery(x) }"), "cpu")
    with pytest.raises(exporter.ProviderError, match="which a torch tensor cannot hold"):
        Runner(model_from("g (string x) => (string y) { y = Identity(x) }"), "cpu")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "upgrade onnx-ops"),
        ({"inputs": 3}, "is damaged"),
        ({"results": {"set": []}}, "is damaged"),
        ({"results": {"port": "z"}}, "is damaged"),
        ({"arguments": {"tuple": []}}, "is damaged"),
        ({"outputs": [{"name": "renamed"}]}, "names 'renamed', which its graph lacks"),
    ],
)
def test_metadata_that_does_not_fit(change, message):
    model = accumulator()
    model.metadata_props[METADATA_KEY] = json.dumps(json.loads(model.metadata_props[METADATA_KEY]) | change)
    with pytest.raises(exporter.ModelFileError, match=message):
        Runner(model, "cpu")


def test_threads_share_a_runner(provider):
    run = Runner(adder(1), provider)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(run, [torch.full((2048,), float(index)) for index in range(40)])
    assert [result.mean().item() for result in results] == list(range(1, 41))


def test_live_placement(provider):
    placed = live_placement(difference(), provider)
    assert (placed.on_cuda, placed.on_cpu, placed.copies) == ((1, {}, 0) if provider == "cuda" else (0, {"Sub": 1}, 0))
