"""A profile's page, in a real browser."""

import pytest

from exporter.interface.metadata import Assumption
from exporter.profiling.results import Cost, FileProfile, Kernel, Latency
from exporter.reports.profile_report import ProfileReport
from tests.exporter.reports.examples import MARKUP

LATENCY = Latency(0.004, 0.003, 0.005, 7)


def kernel(module, seconds, operator="MatMul", flops=1, source="net.py:3", guard=None, on_cuda="cuda"):
    types = ("float32[1, 4]",), ("float16[1, 8]",)
    return Kernel(operator, ("n",), module, source, Cost(seconds, flops, 1), 1, *types, "cpu", on_cuda, guard)


def report_of(*files, name="m.onnx", guards=()):
    profiles = [
        FileProfile(f"{name}{at}", "cpu", {name: "int64[1]"}, LATENCY, 1, 1, file, guards)
        for at, file in enumerate(files)
    ]
    return ProfileReport(profiles, LATENCY, 1)


KERNELS = [
    kernel("encoder.dense", 0.002),
    kernel("encoder.norm", 0.001, "Tan", on_cuda="cpu"),
    kernel("head", 0.001, "Gather", flops=2, source="head.py:9", guard="n <= 8"),
]


def cell(page, path):
    return page.locator(f'#map [title^="{path}:"]')


def area(page, path):
    box = cell(page, path).bounding_box()
    return box["width"] * box["height"]


def test_modules_are_sized_by_cost_and_open_and_close(show):
    page = show(report_of(KERNELS, KERNELS[:1]))
    assert area(page, "encoder") / area(page, "head") == pytest.approx(3, rel=0.03)
    page.get_by_label("Size").select_option("flops")
    assert area(page, "encoder") / area(page, "head") == pytest.approx(1, rel=0.03)
    cell(page, "encoder").click(position={"x": 9, "y": 9})
    assert cell(page, "encoder.dense").count() == 0
    assert "1 would leave the device" in page.locator("#details").inner_text()
    cell(page, "head").click()
    cell(page, "Gather").click()
    for fact in ("float32[1, 4]", "float16[1, 8]", "n <= 8", "head.py:9", "on the device"):
        assert fact in page.locator("#details").inner_text()
    cell(page, "encoder").dblclick()
    assert page.locator("#path button").all_inner_texts() == ["m.onnx0", "encoder"]
    page.locator("#files button").nth(1).click()
    assert (cell(page, "encoder").count(), cell(page, "head").count()) == (1, 0)


def test_search(show):
    page = show(report_of(KERNELS))
    page.get_by_label("Search").fill("TAN net.py")
    assert page.locator("#details h2").inner_text() == "1 of 3 nodes match"
    assert page.locator("#map .unmatched span").all_inner_texts() == ["head", "dense"]
    page.get_by_text("Tan in encoder.norm").click()
    assert page.locator("#map .selected span").inner_text() == "Tan"


def test_markup_stays_text(show):
    text = MARKUP.replace(".", "").replace("/", "") + "</script><!--<script>"
    page = show(report_of([kernel(text, 0.004, text, source=text)], name="<img src=x>", guards=[Assumption(text)]))
    assert page.locator("#details").text_content().count(text) == 4
    assert (page.title(), page.locator("img").count()) == ("Profile of <img src=x>0", 0)


@pytest.mark.sweep
def test_the_page_stays_small_at_50_000_nodes(show):
    kernels = [kernel(f"layers.{at % 5000}.dense" if at % 2 else "", 1e-6 * (1 + at % 7)) for at in range(50_000)]
    page = show(report_of(kernels))
    page.get_by_label("Search").fill("matmul")
    assert page.locator("#details h2").inner_text() == "50,000 of 50,000 nodes match"
    page.locator("#map button", has_text="24,701 more").click()
    assert page.locator("#path button").all_inner_texts() == ["m.onnx0", "24,701 more"]
    assert page.locator("*").count() < 3000
