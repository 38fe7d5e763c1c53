import errno
import io
import itertools
import os
import signal
import sys
import threading
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import exporter
from exporter.files import atomic, drafts, encoding, saving, wire
from exporter.files.reading import ModelFile, read_model
from exporter.files.saving import save_model
from tests.onnx_files import adder, holder

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, resource limits or /proc")
both_layouts = pytest.mark.parametrize("external_data", [False, True], ids=["one file", "two files"])


def stored_weight(path):
    """Read by the onnx package, which also checks the data file's name and place."""
    onnx.checker.check_model(path)
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def in_child(work):
    """The exit code of a forked process that does the work."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        os._exit(work() or 0)
    finally:
        os._exit(99)


@pytest.fixture(params=["nameless drafts", "named drafts"])
def either_system(request, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def base():
    return torch.randn(6, 20, 30)


WEIGHTS = {
    "contiguous": base,
    "permuted": lambda: base().permute(2, 0, 1),
    "sliced": lambda: base()[1:, ::2, 3:],
    "expanded": lambda: base()[:, :1].expand(6, 20, 30),
    "one long row": lambda: base().reshape(1, 1, -1)[..., ::2],
    "parameter": lambda: torch.nn.Parameter(base().mT),
    "bfloat16": lambda: base().bfloat16().mT,
    "float8": lambda: base().to(torch.float8_e4m3fn).mT,
    "bool": lambda: (base() > 0).mT,
    "numpy transposed": lambda: base().numpy().T,
    "numpy reversed": lambda: base().numpy()[::-1, :, ::-1],
    "numpy broadcast": lambda: np.broadcast_to(base().numpy()[0, 0], (40, 30)),
}


@both_layouts
@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_of_any_layout_are_stored_in_row_major_order(tmp_path, monkeypatch, kind, external_data):
    monkeypatch.setattr(encoding, "_BLOCK_BYTES", 1000)
    weight = WEIGHTS[kind]()
    size = save_model(holder(weight), tmp_path / "m.onnx", external_data)
    expected = weight.detach().float().numpy() if isinstance(weight, torch.Tensor) else weight
    np.testing.assert_array_equal(stored_weight(tmp_path / "m.onnx").astype(np.float32), expected)
    assert size == sum(map(len, contents(tmp_path).values()))
    assert set(contents(tmp_path)) == ({"m.onnx", "m.onnx.data"} if external_data else {"m.onnx"})


@both_layouts
def test_four_bit_weights_are_packed(tmp_path, external_data):
    weight = (np.arange(9001) % 16 - 8).astype(ir.DataType.INT4.numpy())
    save_model(holder(weight), tmp_path / "m.onnx", external_data)
    np.testing.assert_array_equal(stored_weight(tmp_path / "m.onnx"), weight)
    np.testing.assert_array_equal(read_model(tmp_path / "m.onnx").graph.initializers["weight"].const_value, weight)


def peak_memory():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@on_linux
@pytest.mark.parametrize("view", [lambda t: t, torch.t, lambda t: t.numpy().T], ids=["torch", "torch.t", "numpy.T"])
def test_saving_makes_no_second_copy_of_a_weight(monkeypatch, view):
    monkeypatch.setattr(encoding, "_BLOCK_BYTES", 1 << 20)

    def megabytes_used():
        model = holder(view(torch.ones(4096, 4096)))
        before = peak_memory()
        assert save_model(model, os.devnull) > 64 << 20
        return (peak_memory() - before) >> 20

    assert 0 <= in_child(megabytes_used) < 24


@both_layouts
def test_reading_maps_the_weights(tmp_path, external_data):
    save_model(adder(1, size=1 << 21), tmp_path / "m.onnx", external_data)
    tracemalloc.start()
    weight = read_model(tmp_path / "m.onnx").graph.initializers["weight"].const_value.numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 8
    assert not weight.flags.writeable
    assert weight.sum() == 1 << 21


@pytest.mark.parametrize("name", ["w", "a longer name" * 9])
def test_validation_reads_the_large_weights_where_they_lie_in_the_file(tmp_path, name):
    model, path = torch.nn.Sequential(torch.nn.Linear(257, 301), torch.nn.Linear(301, 9)), tmp_path / "m.onnx"
    model.add_module(name, torch.nn.Linear(9, 8191))
    exported = exporter.export(model.eval(), torch.randn(2, 257), path)
    graph = onnx.load_from_string(ModelFile(path, exported.model).graph_alone())
    assert sum(map(onnx.external_data_helper.uses_external_data, graph.graph.initializer)) == 2
    onnx.load_external_data_for_model(graph, str(tmp_path))
    stored = onnx.load(path).graph.initializer
    assert [tensor.raw_data for tensor in graph.graph.initializer] == [tensor.raw_data for tensor in stored]


def test_saving_leaves_the_model_as_it_was(tmp_path):
    model = adder(1)
    before = ir.to_proto(model)
    save_model(model, tmp_path / "m.onnx", external_data=True)
    assert ir.to_proto(model) == before


def test_a_model_past_the_size_of_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 4000)
    save_model(adder(3), tmp_path / "m.onnx")
    assert set(contents(tmp_path)) == {"m.onnx", "m.onnx.data"}
    assert exporter.load(tmp_path / "m.onnx", "cpu")(torch.ones(2048)).unique().tolist() == [4]
    for destination, external_data in [(tmp_path / "n.onnx", False), (io.BytesIO(), None)]:
        with pytest.raises(exporter.ModelFileError, match="one ONNX file holds 2 GB"):
            save_model(adder(3), destination, external_data)


def test_a_file_object_that_takes_a_little_at_a_time(tmp_path):
    class Trickle(io.BytesIO):
        def write(self, data):
            return super().write(data[:100])

    save_model(adder(1), file := Trickle())
    save_model(adder(1), tmp_path / "m.onnx")
    assert file.getvalue() == (tmp_path / "m.onnx").read_bytes()


@both_layouts
@pytest.mark.parametrize("name", ["mon modèle (v2).onnx", "模型.onnx", "a..b.onnx", "no suffix"])
def test_paths_with_spaces_and_accents(tmp_path, name, external_data):
    path = tmp_path / "dossier à moi" / name
    path.parent.mkdir()
    for amount in (1, 2):
        save_model(adder(amount), str(path), external_data)
    assert exporter.load(path, "cpu")(torch.zeros(2048)).unique().tolist() == [2]
    assert len(contents(path.parent)) == 1 + external_data


def test_overwriting_removes_the_old_data_unless_another_model_uses_it(tmp_path):
    path, copy = tmp_path / "m.onnx", tmp_path / "copy.onnx"
    save_model(adder(1), path, external_data=True)
    save_model(adder(2), path)
    assert set(contents(tmp_path)) == {"m.onnx"}
    save_model(adder(3), path, external_data=True)
    copy.write_bytes(path.read_bytes())
    save_model(adder(4), path, external_data=True)
    assert (stored_weight(copy)[0], stored_weight(path)[0]) == (3, 4)


@both_layouts
def test_a_model_can_be_saved_over_the_file_it_was_read_from(tmp_path, external_data):
    save_model(adder(5), tmp_path / "m.onnx", external_data)
    save_model(read_model(tmp_path / "m.onnx"), tmp_path / "m.onnx", external_data)
    assert (stored_weight(tmp_path / "m.onnx") == 5).all()


@on_linux
def test_overwriting_keeps_permissions_and_links(tmp_path):
    save_model(adder(1), tmp_path / "m.onnx")
    (tmp_path / "m.onnx").chmod(0o640)
    (tmp_path / "link.onnx").symlink_to("m.onnx")
    save_model(adder(2), tmp_path / "link.onnx")
    assert (tmp_path / "m.onnx").stat().st_mode & 0o777 == 0o640
    assert stored_weight(tmp_path / "m.onnx")[0] == 2


@on_linux
@pytest.mark.parametrize(("old_external", "new_external"), [(True, True), (True, False), (False, True)])
def test_a_kill_at_any_line_leaves_the_old_model_or_the_new_one(tmp_path, old_external, new_external):
    """A copy of the folder is what a kill would leave. The weights differ in size, so a mixed pair cannot load."""
    path, states = tmp_path / "live" / "m.onnx", []
    path.parent.mkdir()
    save_model(adder(1, size=2048), path, old_external)

    def snapshot(frame, *_):
        if frame.f_code.co_filename in (atomic.__file__, drafts.__file__, saving.__file__, encoding.__file__):
            states.append(contents(path.parent))
            return snapshot
        return None

    model, tracer = adder(2, size=4096), sys.gettrace()
    sys.settrace(snapshot)
    try:
        save_model(model, path, new_external)
    finally:
        sys.settrace(tracer)
    seen = []
    for index, (state, _) in enumerate(itertools.groupby(states)):
        (folder := tmp_path / str(index)).mkdir()
        for name, content in state.items():
            (folder / name).write_bytes(content)
        weight = stored_weight(folder / "m.onnx")
        seen.append((len(weight), *set(weight.tolist())))
    assert [version for version, _ in itertools.groupby(seen)] == [(2048, 1), (4096, 2)]


def interrupted_model(interrupt):
    model = adder(2)
    model.graph.initializers["weight"].const_value = ir.LazyTensor(interrupt, ir.DataType.FLOAT, ir.Shape([2048]))
    return model


@on_linux
@both_layouts
def test_a_kill_while_the_weights_are_written_leaves_no_litter(tmp_path, external_data):
    if not (probe := atomic._open_nameless(tmp_path)):
        pytest.skip("this file system has no nameless files")
    probe.close()
    save_model(adder(1), tmp_path / "m.onnx", external_data)
    before, model = contents(tmp_path), interrupted_model(lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert in_child(lambda: save_model(model, tmp_path / "m.onnx", external_data)) == -signal.SIGKILL
    assert contents(tmp_path) == before


@both_layouts
@pytest.mark.usefixtures("either_system")
@pytest.mark.parametrize(
    ("fault", "raised", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (OSError(errno.ENOSPC, "No space left on device"), exporter.ModelFileError, "m.onnx: the disk is full"),
    ],
)
def test_a_fault_while_writing_changes_nothing(tmp_path, external_data, fault, raised, message):
    def fail():
        raise fault

    save_model(adder(1), tmp_path / "m.onnx", external_data)
    before = contents(tmp_path)
    with pytest.raises(raised, match=message):
        save_model(interrupted_model(fail), tmp_path / "m.onnx", external_data)
    assert contents(tmp_path) == before


@on_linux
@both_layouts
@pytest.mark.usefixtures("either_system")
def test_a_write_that_the_system_cuts_short_changes_nothing(tmp_path, external_data):
    def save_under_a_quota():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(exporter.ModelFileError, match="File too large"):
            save_model(adder(2, size=512), tmp_path / "m.onnx", external_data)

    save_model(adder(1), tmp_path / "m.onnx", external_data)
    before = contents(tmp_path)
    assert in_child(save_under_a_quota) == 0
    assert contents(tmp_path) == before


@on_linux
def test_a_read_only_file_or_folder_is_refused(tmp_path):
    def save_as_a_plain_user():
        os.chdir(tmp_path)
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(exporter.ModelFileError, match="the file is read-only"):
            save_model(adder(2), "m.onnx")
        with pytest.raises(exporter.ModelFileError, match="its folder is read-only"):
            save_model(adder(2), "locked/m.onnx")

    save_model(adder(1), tmp_path / "m.onnx")
    (tmp_path / "m.onnx").chmod(0o444)
    (tmp_path / "locked").mkdir(0o555)
    tmp_path.chmod(0o777)
    assert in_child(save_as_a_plain_user) == 0
    assert stored_weight(tmp_path / "m.onnx")[0] == 1


@on_linux
def test_a_save_leaves_the_draft_of_another_process_alone(tmp_path):
    def save_as_another_process():
        atomic._own_drafts.clear()
        save_model(adder(2), tmp_path / "other.onnx")

    with drafts.DraftFile(adder(1), tmp_path / "m.onnx", external_data=True) as draft:
        assert in_child(save_as_another_process) == 0
        draft.commit()
    assert stored_weight(tmp_path / "m.onnx")[0] == 1


def test_bad_destinations(tmp_path):
    (closed := io.BytesIO()).close()
    for destination, error, message in [
        (tmp_path, exporter.ModelFileError, "it is a folder"),
        (tmp_path / "absent" / "m.onnx", exporter.ModelFileError, "there is no folder"),
        (tmp_path / ("m" * 300), exporter.ModelFileError, "too long"),
        ("a\0b", exporter.InvalidInputError, "not a valid path"),
        (io.StringIO(), exporter.InvalidInputError, "binary mode"),
        (closed, exporter.InvalidInputError, "not open for writing"),
        (7, exporter.InvalidInputError, "not int"),
    ]:
        with pytest.raises(error, match=message):
            save_model(adder(1), destination)
    with pytest.raises(exporter.InvalidInputError, match="needs the path of a file"):
        save_model(adder(1), io.BytesIO(), external_data=True)
    assert not contents(tmp_path)


@pytest.mark.usefixtures("either_system")
def test_two_threads_that_save_to_one_path_leave_a_matching_pair(tmp_path):
    both_writing, sizes = threading.Barrier(2, timeout=20), []

    def save(amount):
        def weight():
            both_writing.wait()
            return ir.tensor(np.full(2048, amount, np.float32))

        model = interrupted_model(weight)
        model.doc_string = str(amount)
        sizes.append(save_model(model, tmp_path / "m.onnx", external_data=True))

    threads = [threading.Thread(target=save, args=(amount,)) for amount in (1, 2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert len(sizes) == 2
    assert set(stored_weight(tmp_path / "m.onnx")) == {int(onnx.load(tmp_path / "m.onnx").doc_string)}
