import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch

import exporter

LINEAR = "import torch\nmodel, x = torch.nn.Linear(3, 2).eval(), torch.ones(4, 3)\n"


def shape_of_input(path):
    return [dim.dim_param or dim.dim_value for dim in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("result", "shape"),
    [
        ("model, (x,)", [4, 3]),
        ("model, x", [4, 3]),
        ("model, {'input': x}", [4, 3]),
        ("model, (), {'input': x}", [4, 3]),
        ("dict(model=model, args=(x,), dynamic_shapes=[{0: 'rows'}])", ["rows", 3]),
    ],
)
def test_each_form_of_a_function(workspace, command, result, shape):
    (workspace / "net.py").write_text(f"{LINEAR}def build(): return {result}")
    command("export", "net.py:build", "-o", "net.onnx")
    assert shape_of_input("net.onnx") == shape


def test_flags_override_the_example(workspace, command):
    (workspace / "net.py").write_text(f"{LINEAR}def build(): return model, (x,)")
    np.savez("in.npz", np.ones((5, 7, 3), np.float32))
    flags = "--inputs in.npz --dtype float16 --dynamic input:1=rows --opset 19 --external-data"
    command("export", "net.py:build", "-o", "new/folder/net.onnx", *flags.split())
    assert shape_of_input("new/folder/net.onnx") == [5, "rows", 3]
    assert onnx.load("new/folder/net.onnx").opset_import[0].version == 19
    assert exporter.load("new/folder/net.onnx")(torch.ones(5, 1, 3).half()).dtype == torch.float16


def test_a_script_imports_the_users_own_models_package(workspace, command, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "models"]:
        monkeypatch.delitem(sys.modules, name)
    (workspace / "models").mkdir()
    (workspace / "models/__init__.py").write_text(LINEAR)
    (workspace / "models/json.py").write_text("from models import model, x\ndef build(): return model, x")
    command("export", "models/json.py:build", "-o", "net.onnx")
    theirs = sys.modules.pop("models")
    torch.testing.assert_close(exporter.load("net.onnx")(theirs.x), theirs.model(theirs.x))
    assert hasattr(sys.modules["json"], "loads")


def test_further_inputs_are_validated_on(workspace, command):
    (workspace / "net.py").write_text(f"{LINEAR}def build(): return model")
    np.savez("a.npz", input=np.ones((4, 3)))
    np.savez("b.npz", input=np.ones((5, 3)))
    np.savez("c.npz", other=np.ones((4, 3)))
    export = ["export", "net.py:build", "-o", "net.onnx", "--no-source-metadata", "--inputs", "a.npz", "--inputs"]
    command(*export, "b.npz", "--dynamic", "input:0")
    command(*export, "b.npz", status=1)
    assert "the same tensors as the first" in command(*export, "c.npz", status=1).err


def test_a_saved_program_keeps_its_dynamic_axes(workspace, command):
    model = torch.nn.Linear(3, 2)
    program = torch.export.export(model, (torch.ones(4, 3),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, "net.pt2")
    command("export", "net.pt2", "-o", "net.onnx")
    x = torch.randn(9, 3)
    torch.testing.assert_close(exporter.load("net.onnx")(x), model(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py:build", "no such file"),
        ("net.py", "name the function"),
        ("net.py:absent", "has no function 'absent'"),
        ("net.py:fails", "raised ZeroDivisionError: division by zero\n    at net.py:3"),
        ("net.py:bare", "returned a Linear; it must return"),
        ("net.py:misspelt", "returned the key 'arg'"),
        ("net.py:bare --task fill-mask", "--task applies to models from a hub"),
        ("absent.pt2", "no such file"),
        ("empty.pt2", "empty, truncated"),
        ("other.pt2", "as a program from torch.export.save"),
        ("weights.pth", "cannot build a model from the file"),
        ("./absent", "there is no folder"),
        (".", "has no config.json"),
    ],
)
def test_a_bad_source_is_named_and_leaves_nothing(workspace, command, arguments, message):
    functions = "def fails(): 1 / 0\ndef bare(): return model\ndef misspelt(): return dict(model=model, arg=x)"
    (workspace / "net.py").write_text(LINEAR + functions)
    (workspace / "empty.pt2").touch()
    torch.save({}, "other.pt2")
    assert message in command("export", *arguments.split(), "-o", "out/net.onnx", status=1).err
    assert not (workspace / "out").exists()


def test_the_destination_is_checked_before_the_source_is_loaded(workspace, command):
    (workspace / "file").touch()
    assert "cannot write" in command("export", "absent.pt2", "-o", "file/net.onnx", status=1).err


def test_the_source_is_never_the_destination(workspace, command):
    (workspace / "net.py").write_text(script := f"{LINEAR}def build(): return model, x")
    assert "would be lost" in command("export", "net.py:build", "-o", "net.py", status=1).err
    assert (workspace / "net.py").read_text() == script
    assert "is empty" in command("export", "net.py:build", "-o", "", status=1).err
    assert "is empty" in command("export", "", "-o", "net.onnx", status=1).err


@pytest.fixture
def package(workspace):
    """A package whose model imports from its parent, with trained weights and an example beside it."""
    (workspace / "shop/nets").mkdir(parents=True)
    (workspace / "shop/sizes.py").write_text("WIDTH = 3")
    (workspace / "shop/nets/small.py").write_text(
        "import torch\n"
        "from ..sizes import WIDTH\n"
        "class Net(torch.nn.Sequential):\n"
        "    def __init__(self): super().__init__(torch.nn.Linear(WIDTH, 2), torch.nn.Dropout())\n"
        "class Wide(Net):\n"
        "    def __init__(self, width): pass\n"
        "def make(): return Net()\n"
        "model = Net()\n"
    )
    trained = torch.nn.Sequential(torch.nn.Linear(3, 2))
    torch.save({"epoch": 3, "state_dict": torch.nn.DataParallel(trained).state_dict()}, "best.ckpt")
    np.save("x.npy", np.ones((4, 3)))
    yield trained
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


@pytest.mark.parametrize("source", ["shop.nets.small:Net", "shop/nets/small.py:make", "shop.nets.small:model"])
def test_a_model_alone_with_its_weights_and_inputs(package, command, source):
    command("export", source, "--weights", "best.ckpt", "--inputs", "x.npy", "-o", "net.onnx")
    x = torch.randn(4, 3)
    torch.testing.assert_close(exporter.load("net.onnx")(x), package(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch cannot make TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_archive(package, command):
    torch.jit.save(torch.jit.script(package), "script.pt")
    command("export", "script.pt", "--inputs", "x.npy", "--dynamic", "input:0", "-o", "net.onnx")
    x = torch.randn(7, 3)
    torch.testing.assert_close(exporter.load("net.onnx")(x), package(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("shop.absent:Net", "there is no module 'shop.absent'"),
        ("shop.nets.small:Wide", "missing a required argument: 'width'"),
        ("shop.nets.small:Net --weights whole.pt", "holds a pickled torch.nn.modules.container.Sequential"),
        ("shop.nets.small:Net --weights other.pt", "it lacks '0.weight', '0.bias', and the model has no use for 'w'"),
        ("shop.nets.small:Net --weights wider.pt", "size mismatch for 0.weight"),
        ("best.ckpt", "weights without the model's code"),
        ("script.pt", "a TorchScript archive"),
        ("model.gguf", "a GGUF model"),
        ("shop/nets", "it holds small.py, which is Python code"),
    ],
)
def test_what_does_not_fit_is_named(package, command, arguments, message):
    torch.save(package, "whole.pt")
    torch.save({"w": torch.ones(1)}, "other.pt")
    torch.save(torch.nn.Sequential(torch.nn.Linear(4, 2)).state_dict(), "wider.pt")
    with zipfile.ZipFile("script.pt", "w") as archive:
        archive.writestr("script/constants.pkl", "")
    assert message in command("export", *arguments.split(), "--inputs", "x.npy", "-o", "net.onnx", status=1).err
