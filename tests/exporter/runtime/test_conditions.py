import pytest

from exporter.runtime.conditions import evaluate


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("2*a + b - 1", 9),
        ("(-a) // 2", -2),
        ("a % 2 == 0 or not (b < 4)", True),
        ("a != 1 and b >= 5", False),
        ("math.ceil(torch.sym_float(a) / 2) + max(a, b)**2", 18),
        ("a if b > 9 else 7", 7),
        ("a + unknown", None),
        ("a // 0", None),
        ("batch size", None),
        ("print(a)", None),
        ("'a' * a", None),
        ("9**9**9**9", None),
    ],
)
def test_evaluate(expression, value):
    assert evaluate(expression, {"a": 3, "b": 4}) == value
