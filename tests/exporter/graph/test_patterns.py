import onnx_ir as ir

from exporter.graph.patterns import Pattern, op

X = Pattern()


def apply(op_type, x, **attributes):
    return ir.node(op_type, [x], attributes).outputs[0]


def test_an_optional_op_is_taken_where_it_is_present():
    x, pattern = ir.val("x"), op.Relu(op.Neg(X, optional=True))
    assert pattern.match(apply("Relu", apply("Neg", x)))[X] is x
    assert pattern.match(apply("Relu", x))[X] is x
    assert pattern.match(apply("Neg", x)) is None


def test_a_node_must_meet_its_condition():
    x, pattern = ir.val("x"), op.Softmax(X, when=lambda node: node.attributes.get_int("axis") == 1)
    assert pattern.match(apply("Softmax", x, axis=1))[X] is x
    assert pattern.match(apply("Softmax", x, axis=0)) is None
