import contextlib

from exporter.isolation.function_code import functions_in, replace_code, replace_globals


def test_code_and_globals_are_put_back():
    namespace = {"scale": 2}
    exec(compile("def size(items): return len(items) * scale", "<sizes>", "exec"), namespace)
    before, [size] = dict(namespace), functions_in({"<sizes>"})
    with contextlib.ExitStack() as undo:
        replace_globals(namespace, {"len": sum, "scale": 10}, undo)
        assert size([3]) == 30
        replace_code(size, (lambda items: items).__code__, undo)
        assert size([3]) == [3]
    assert size([3]) == 2
    assert namespace == before
