import pytest
import torch

import exporter
from exporter.interface.metadata import Interface
from exporter.runtime.conditions import broken
from tests.random_programs import Program
from tests.support import assert_same


def check(exported, program, first_size=None):
    ours, theirs = program.example(first_size), program.example(first_size)
    try:
        expected = program(theirs)
    except (RuntimeError, IndexError):
        assert first_size is not None
        return
    assert_same((exported(ours), ours), (expected, theirs), tolerance=0)


def check_static(seed):
    program = Program(seed)
    print(program)
    check(exporter.export(program, (program.example(),), verify=False), program)


def check_dynamic(seed):
    """Right at every size that the export does not warn of, or refused because an alias depends on the size."""
    program = Program(seed, dynamic=True, length=8)
    print(program)
    try:
        shapes = [{0: torch.export.Dim.AUTO}]
        exported = exporter.export(program, (program.example(),), dynamic_shapes=shapes, verify=False)
    except exporter.UnsupportedError as error:
        assert all("only at some sizes" in problem.cause for problem in error.problems)
        return
    interface = Interface.of(exported.model)
    for size in (None, 1, 2, 3, 5) if interface.axes else (None,):
        if size is None or not broken(interface.assumptions, {interface.axes[0].name: size}):
            check(exported, program, size)


@pytest.mark.parametrize("seed", range(80))
def test_a_program_with_static_sizes_matches_eager(seed):
    check_static(seed)


@pytest.mark.parametrize("seed", range(20))
def test_a_program_with_a_dynamic_size_matches_eager(seed):
    check_dynamic(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(1000, 6000))
def test_many_static_programs(seed):
    check_static(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(1000, 1500))
def test_many_dynamic_programs(seed):
    check_dynamic(seed)
