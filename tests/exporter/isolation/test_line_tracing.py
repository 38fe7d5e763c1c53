import sys

import pytest

from exporter.isolation.line_tracing import lines_traced


def followed():
    ignored()
    raise KeyError


def ignored():
    pass


def test_only_the_chosen_calls_are_traced_and_the_outer_trace_comes_back():
    events, outer = [], sys.gettrace()

    def note(frame, event):
        events.append((event, frame.f_lineno - followed.__code__.co_firstlineno))

    with pytest.raises(KeyError), lines_traced(lambda frame: frame.f_code is followed.__code__, note):
        followed()
    assert events == [("line", 1), ("line", 2), ("exception", 2), ("return", 2)]
    assert sys.gettrace() is outer
