"""Faults to plant in an export. Each wraps a lowering: (the right one, its arguments by name) -> a wrong result."""

import pytest

import exporter
from exporter.lowering import context as calls
from onnx_ops.core.recorder import active


def plant(monkeypatch, op, module, fault):
    """Make the lowering of `aten.<op>` faulty, in the module whose path ends like `module`."""
    find_lowering = calls.find_lowering

    def find_faulty_lowering(target, **options):
        right, origin = find_lowering(target, **options), active().metadata
        is_victim = origin.get("onnx_ops.op", "").split(".")[1:2] == [op]
        if not (right and is_victim and origin.get("onnx_ops.module", "").endswith(module)):
            return right
        return lambda target, named: fault(lambda **changes: right(target, {**named, **changes}), named)

    monkeypatch.setattr(calls, "find_lowering", find_faulty_lowering)


def with_arguments(**changes):
    return lambda right, _: right(**changes)


def with_changed(name, change):
    return lambda right, named: right(**{name: change(named[name])})


def swapping(first, second):
    return lambda right, named: right(**{first: named[second], second: named[first]})


def afterwards(change):
    return lambda right, _: change(right())


def doing_nothing(_, named):
    return next(iter(named.values())) * 1


def failed_export(*args, **options):
    """The report of an export that validation must reject."""
    with pytest.raises(exporter.ValidationError) as caught:
        exporter.export(*args, **options)
    return caught.value.report


def file_of(function, *args, **options):
    return exporter.export(function, args, verify=False, **options).model


def rejection(model, file, *args, **options):
    """The message with which validation must reject a file."""
    with pytest.raises(exporter.ValidationError) as caught:
        exporter.validate(model, file, args, **options)
    assert caught.value.report.status == "failed"
    return str(caught.value)


def summary_of(model, *args, **options):
    """Of an export that validation must pass."""
    return exporter.export(model, args, **options).report.validation.summary()
