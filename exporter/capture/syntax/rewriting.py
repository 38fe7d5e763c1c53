"""Rewriting a function so that its branches and loops call `helpers`, with each block as a closure.

if test: A          ->  def then(): A / def otherwise(): B / def rest(): C
else: B                 if_statement(site, test, then, otherwise, dead, rest, finally_dead)
C
for x in xs: A      ->  def body(x): A / for_loop(site, xs, body, stop, dead)
f(a) and b[i]       ->  both(site, callee(f)(a), lambda: subscripted(b)[i])
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence

from exporter.capture.syntax import exits
from exporter.capture.syntax.desugaring import desugared
from exporter.capture.syntax.generators import is_generator, pushing_form
from exporter.capture.syntax.nodes import HELPERS, Located, constant, function, helper, load, parameters, placed, thunk
from exporter.capture.syntax.scopes import (
    FUNCTIONS,
    Liveness,
    blocks_of,
    bound_names,
    captured_names,
    may_suppress,
    own_nodes,
    read_names,
)
from exporter.capture.syntax.unbound import with_checked_reads

_LOGGING = {"warn", "warning", "warning_once", "info", "debug", "print"}
_READING = {
    "item",
    "tolist",
    "format",
    "len",
    "size",
    "numel",
    "sum",
    "mean",
    "max",
    "min",
    "any",
    "int",
    "float",
    "str",
    "bound",
}
_MOST_IN_REST = 12  # branches; each nests those after it one level deeper
_CONSUMERS = {"list", "tuple", "max", "min", "sorted", "set", "dict"}  # these read a generator to its end
_SEARCHES = {"any", "all", "next"}  # and these stop early
_DRAINING = {*_CONSUMERS, *_SEARCHES, "sum", "prod", "join", "reduce", "extend"}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.In: "is_in", ast.NotIn: "not_in", ast.Is: "is_same"}
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_ON_SETS = (ast.BitOr, ast.BitAnd, ast.BitXor, ast.Sub, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_UNMOVABLE = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def rewrite(definition: ast.FunctionDef | ast.Lambda, file: str) -> None:
    for head in (definition.args, *getattr(definition, "decorator_list", ())):
        for inner in [node for node in own_nodes([head]) if isinstance(node, ast.Lambda)]:
            rewrite(inner, file)
    if isinstance(definition, ast.Lambda):
        definition.body = _Rewriter(definition, file).visit(definition.body)
    else:
        definition.body = _Rewriter(definition, file).function_body(definition.body)


def _is_movable(*nodes: ast.AST) -> bool:
    """Whether the code means the same inside a lambda."""
    return not any(isinstance(part, _UNMOVABLE) or _reads_frame(part) for node in nodes for part in ast.walk(node))


def _reads_frame(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return False
    return len(node.args) == {"locals": 0, "vars": 0, "eval": 1, "exec": 1}.get(node.func.id)


def _can_fill(node: ast.ListComp | ast.GeneratorExp) -> bool:
    return _is_movable(node) and not any(clause.is_async for clause in node.generators) and not _binds_late(node)


def _binds_late(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Whether a closure in it may read its variables in a later round."""
    used_at_once: set[ast.AST] = set()
    for call in (part for part in ast.walk(node.elt) if isinstance(part, ast.Call)):
        used_at_once.update([call.func], (keyword.value for keyword in call.keywords if keyword.arg == "key"))
        used_at_once.update(call.args if _name_of(call) in _DRAINING else ())
    closures = (part for part in ast.walk(node.elt) if isinstance(part, (ast.Lambda, ast.GeneratorExp)))
    targets = {part.id for clause in node.generators for part in ast.walk(clause.target) if isinstance(part, ast.Name)}
    return any(targets & _read_later(closure) for closure in closures if closure not in used_at_once)


def _read_later(closure: ast.Lambda | ast.GeneratorExp) -> set[str]:
    if isinstance(closure, ast.GeneratorExp):
        return read_names(closure.elt, *closure.generators[0].ifs, *closure.generators[1:])
    return read_names(closure.body) - {formal.arg for formal in ast.walk(closure.args) if isinstance(formal, ast.arg)}


def _is_a_branch(node: ast.If) -> bool:
    return not any(map(_only_raises, (node.body, node.orelse)))


def _only_raises(side: Sequence[ast.stmt]) -> bool:
    return exits.only_raises(side) and not exits.sets_flags(side)


def _loggers_in(node: ast.If) -> list[ast.expr]:
    """The functions that it calls, if it may do nothing but log."""
    calls = [step.value for step in node.body if isinstance(step, ast.Expr) and isinstance(step.value, ast.Call)]
    inner = (part for call in calls for part in ast.walk(call) if isinstance(part, ast.Call) and part is not call)
    is_plain = not node.orelse and len(calls) == len(node.body) and _is_movable(*calls)
    files = (keyword.value for call in calls for keyword in call.keywords if keyword.arg == "file")
    is_plain &= all(ast.unparse(file).startswith("sys.std") for file in files)
    if is_plain and set(map(_name_of, calls)) <= _LOGGING and set(map(_name_of, inner)) <= _READING:
        return [copy.deepcopy(call.func) for call in calls]
    return []


def _may_be_bool(operand: ast.expr, op: ast.operator) -> bool:
    return type(op) in _ARITHMETIC and isinstance(operand, (ast.Name, ast.Compare, ast.BoolOp, ast.UnaryOp))


def _matched(operand: ast.expr, op: ast.AST) -> ast.expr:
    return (
        helper("with_plain_keys", operand)
        if isinstance(op, _ON_SETS) and type(operand) is not ast.Constant
        else operand
    )


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, definition: ast.FunctionDef | ast.Lambda, file: str) -> None:
        self._file, self._arguments = file, definition.args
        self._globals: set[str] = set()
        self._read_after_return: set[str] = set()
        self._liveness: Liveness | None = None  # None where statements stay as they are

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        if is_generator(body):
            return self._statements([*pushing_form(body, self._arguments), *body])
        nodes = list(own_nodes(body))
        if any(map(_reads_frame, nodes)):  # a closure would have only some of the variables
            return self._statements(body)
        declarations = [node for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal))]
        outer = {name for node in declarations for name in node.names}
        self._globals = {name for node in declarations if isinstance(node, ast.Global) for name in node.names}
        body = exits.without_exits(with_checked_reads(desugared(body, self._file), self._arguments))
        self._liveness = Liveness(body, captured_names(body) | outer)
        last = read_names(*(step for node in nodes for step in getattr(node, "finalbody", ())))
        self._read_after_return = {exits.KEPT + name for name in last | outer | captured_names(body)}
        # An annotation makes a name local without binding it, so that the closures can.
        names = sorted(bound_names(body) - outer)
        own = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1) for name in names]
        return [*declarations, *(placed(node, body[0]) for node in own), *self._statements(body[:-1]), body[-1]]

    def _statements(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        branches = [place for place, step in enumerate(block) if isinstance(step, ast.If) and _is_a_branch(step)]
        place = 0
        while place < len(block):
            statement, place = block[place], place + 1
            if self._liveness is not None and isinstance(statement, ast.If) and _is_a_branch(statement):
                later = [other for other in branches if other >= place]
                end = later[_MOST_IN_REST] if len(later) > _MOST_IN_REST else len(block)
                rewritten += self._branch(statement, list(block[place:end]))
                place = end
            else:
                result = self.visit(statement)
                rewritten += result if isinstance(result, list) else [result]
        return rewritten

    def _branch(self, node: ast.If, rest: list[ast.stmt]) -> list[ast.stmt]:
        assert self._liveness is not None
        dead, finally_dead = self._dead(node), bound_names([node, *rest]) - self._liveness.after[[node, *rest][-1]]
        site, test = self._site(node), self._test(node.test)
        if loggers := _loggers_in(node):
            test = helper("unless_logging", test, thunk(ast.Tuple(loggers, ast.Load())))
        blocks = {"then": node.body, "else": node.orelse, "rest": rest}
        closures = [self._closure(role, block, node) for role, block in blocks.items()]
        then, otherwise, after = (load(closure.name) for closure in closures)
        call = helper(
            "if_statement",
            site,
            test,
            then,
            otherwise,
            dead,
            after,
            constant(sorted(finally_dead | self._read_after_return)),
        )
        return [*closures, placed(ast.Expr(call), node)]

    def _site(self, node: Located) -> ast.expr:
        return constant((self._file, node.lineno, getattr(node, "implied", node.col_offset)))

    def _closure(self, role: str, block: list[ast.stmt], at: Located, *formals: str) -> ast.FunctionDef:
        names = bound_names(block)
        scopes = (ast.Global, names & self._globals), (ast.Nonlocal, names - self._globals)
        body = [*(kind(sorted(some)) for kind, some in scopes if some), *self._statements(block or [ast.Pass()])]
        return function(f"_flow_{role}", parameters(*formals), body, at)

    def _dead(self, node: ast.stmt) -> ast.expr:
        assert self._liveness is not None
        return constant(sorted(bound_names([node]) - self._liveness.needed[node] | self._read_after_return))

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp) and _is_movable(node):
            return self._joined(node, [placed(helper("truth", self._test(value)), value) for value in node.values])
        return self.visit(node)

    def _joined(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        first, *others = values
        if not others:
            return first
        name = "both" if isinstance(node.op, ast.And) else "either"
        return placed(helper(name, self._site(values[1]), first, thunk(self._joined(node, others))), node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> ast.AST:
        rewrite(node, self._file)
        return node

    visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef | ast.AsyncFunctionDef) -> ast.AST:
        """Only the functions in it change."""
        for inner in [part for part in own_nodes(node.body) if isinstance(part, (*FUNCTIONS, ast.ClassDef))]:
            self.visit(inner)
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return node if self._liveness is None else placed(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.test = placed(helper("passes", self._test(node.test), ast.Constant(True)), node.test)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        """One that stays an `if`."""
        test = self._test(node.test)
        if not _is_a_branch(node):
            test = helper("passes", test, ast.Constant(not _only_raises(node.body)))
        node.test = placed(test, node.test)
        node.body, node.orelse = self._statements(node.body), self._statements(node.orelse)
        return node

    def visit_Try(self, node: ast.Try | ast.With) -> ast.AST | list[ast.stmt]:
        catches = exits.goes_on_after_errors(node) if isinstance(node, ast.Try) else may_suppress(node)
        only_joins = isinstance(node, ast.With) and not node.items
        if self._liveness is not None and (catches or only_joins) and not hasattr(node, "is_wrapped"):
            vars(node)["is_wrapped"], dead = True, self._dead(node)
            closure = self._closure("try", node.body if only_joins else [node], node)
            call = helper("try_statement", self._site(node), load(closure.name), dead)
            return [closure, placed(ast.Expr(call), node)]
        self.visit_Match(node)
        for handler in getattr(node, "handlers", ()):
            handler.body.insert(0, placed(ast.Expr(helper("check_caught")), handler))
        return node

    visit_With = visit_Try

    def visit_Match(self, node: ast.stmt) -> ast.AST:
        for block in blocks_of(node):
            block[:] = self._statements(block)
        for item in getattr(node, "items", ()):
            self.visit(item)
        return node

    def _stop(self, node: ast.stmt) -> ast.expr:
        return thunk(ast.Tuple(list(map(load, node.stops)), ast.Load()))  # type: ignore[attr-defined]

    def visit_While(self, node: ast.While) -> ast.AST | list[ast.stmt]:
        if self._liveness is None:
            return self.generic_visit(node)
        dead, value = self._dead(node), ast.Return(node.test)
        test, body = self._closure("test", [value], node), self._closure("body", node.body, node)
        call = helper("while_loop", self._site(node), load(test.name), load(body.name), self._stop(node), dead)
        return [test, body, placed(ast.Expr(call), node)]

    def visit_Return(self, node: ast.Return) -> ast.AST:
        is_test = not hasattr(node, "lineno")  # of a `while`
        return ast.Return(self._test(node.value)) if is_test and node.value else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST | list[ast.stmt]:
        if self._liveness is None:
            return self.generic_visit(node)
        dead, start = self._dead(node), placed(ast.Assign([node.target], load("_flow_item")), node)
        body = self._closure("body", [start, *node.body], node, "_flow_item")
        is_new, items = ast.Constant(isinstance(node.iter, ast.Call)), self.visit(node.iter)
        call = helper("for_loop", self._site(node), items, load(body.name), self._stop(node), dead, is_new)
        return [body, placed(ast.Expr(call), node)]

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _is_movable(node.body, node.orelse):
            return self.generic_visit(node)
        sides = (thunk(self.visit(side)) for side in (node.body, node.orelse))
        return placed(helper("choose", self._site(node.test), self._test(node.test), *sides), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return self._joined(node, list(map(self.visit, node.values))) if _is_movable(node) else self.generic_visit(node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Invert):
            return placed(helper("inverted", self.visit(node.operand)), node)
        if not isinstance(node.op, ast.Not):
            is_plain = isinstance(node.operand, ast.Constant)
            node.operand = node.operand if is_plain else placed(helper("as_summand", self.visit(node.operand)), node)
            return node
        return placed(helper("negate", self._test(node.operand)), node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        spec = self.visit(node.format_spec) if node.format_spec else ast.Constant("")
        return placed(helper("formatted", self.visit(node.value), ast.Constant(node.conversion), spec), node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return placed(helper("joined", *map(self.visit, node.values)), node)

    def visit_Set(self, node: ast.Set) -> ast.AST:
        return placed(helper("new_set", self.visit(placed(ast.List(node.elts, ast.Load()), node))), node)

    def visit_SetComp(self, node: ast.SetComp) -> ast.AST:
        return placed(helper("new_set", self.visit(placed(ast.ListComp(node.elt, node.generators), node))), node)

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        if None in node.keys and len(node.keys) > 1:
            node.values = [
                value if key else helper("with_plain_keys", value)
                for key, value in zip(node.keys, node.values, strict=True)
            ]
        if None in node.keys or all(isinstance(key, ast.Constant) for key in node.keys):
            return node
        pairs = [ast.Tuple([key, value], ast.Load()) for key, value in zip(node.keys, node.values, strict=True) if key]
        return placed(helper("new_dict", ast.List([*pairs], ast.Load())), node)

    def visit_DictComp(self, node: ast.DictComp) -> ast.AST:
        pairs = ast.ListComp(ast.Tuple([node.key, node.value], ast.Load()), node.generators)
        return placed(helper("new_dict", self.visit(placed(pairs, node))), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.Mod):
            return placed(helper("modulo", self.visit(node.left), self.visit(node.right)), node)
        is_repetition = isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List)
        has_bool = _may_be_bool(node.left, node.op) or _may_be_bool(node.right, node.op)
        self.generic_visit(node)
        node.left, node.right = (_matched(side, node.op) for side in (node.left, node.right))
        if is_repetition:
            return placed(helper("repeated", node.left, helper("as_summand", node.right)), node)
        name = ast.Constant(_ARITHMETIC.get(type(node.op)))
        return placed(helper("combined", name, node.left, node.right), node) if has_bool else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        has_bool = _may_be_bool(node.value, node.op)
        self.generic_visit(node)
        node.value = _matched(placed(helper("as_summand", node.value), node) if has_bool else node.value, node.op)
        if isinstance(node.target, ast.Name) and isinstance(node.op, _ON_SETS):
            return [placed(ast.Expr(_matched(load(node.target.id), node.op)), node), node]
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        return placed(self._chain(node.left, node.ops, node.comparators), node) if _is_movable(node) else node

    def _chain(self, left: ast.expr, ops: Sequence[ast.cmpop], rights: Sequence[ast.expr]) -> ast.expr:
        if len(ops) == 1:
            if isinstance(ops[0], ast.IsNot):
                return helper("negate", helper("is_same", left, rights[0]))
            name = _COMPARISONS.get(type(ops[0]))
            left, right = (_matched(side, ops[0]) for side in (left, rights[0]))
            return helper(name, left, right) if name else ast.Compare(left, [ops[0]], [right])
        first, middle = f"_flow_left_{len(ops)}", f"_flow_middle_{len(ops)}"
        head, tail = self._chain(load(first), ops[:1], [load(middle)]), self._chain(load(middle), ops[1:], rights[1:])
        both = helper("both", self._site(rights[0]), head, thunk(tail))
        return ast.Call(thunk(both, first, middle), [left, rights[0]], [])

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = placed(helper("subscripted", node.value), node)
        return node

    def visit_List(self, node: ast.List) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or not any(isinstance(part, ast.Starred) for part in node.elts):
            return node
        parts = (part.value if isinstance(part, ast.Starred) else ast.List([part], ast.Load()) for part in node.elts)
        return placed(helper("concatenate", *parts), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None)
        if name in ("locals", "vars", "eval", "exec", "globals"):  # these read the caller's frame
            return self.generic_visit(node)
        if name == "super":
            if not node.args and (positional := [*self._arguments.posonlyargs, *self._arguments.args]):
                node.args = [load("__class__"), load(positional[0].arg)]  # a closure has no `self` of its own
            return placed(node, node)
        if getattr(getattr(node.func, "value", None), "value", None) is HELPERS:
            return self.generic_visit(node)
        first = node.args[0] if node.args else None
        if name in _SEARCHES and isinstance(first, ast.GeneratorExp) and _can_fill(first):
            return placed(helper("search", node.func, self._filling(first), *map(self.visit, node.args[1:])), node)
        # As a list, the items of a filtered sum have a first one, from which the total can start as a tensor.
        is_filtered_sum = name == "sum" and any(clause.ifs for clause in getattr(first, "generators", ()))
        if (is_filtered_sum or name in _CONSUMERS or _name_of(node) in ("join", "prod")) and isinstance(
            first, ast.GeneratorExp
        ):
            node.args[0] = placed(ast.ListComp(first.elt, first.generators), first)
        self.generic_visit(node)
        node.func = placed(helper("callee", node.func), node.func)
        if name == "zip" and isinstance(first, ast.Starred) and len(node.args) == 1 and not node.keywords:
            return placed(helper("transposed", node.func, first.value), node)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return (
            placed(helper("comprehension", self._filling(node)), node) if _can_fill(node) else self.generic_visit(node)
        )

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        if not _can_fill(node):
            return node
        source, node.generators[0].iter = node.generators[0].iter, placed(load("_flow_source"), node)
        pulling, pushing = self.generic_visit(copy.deepcopy(node)), self._filling(node)
        assert isinstance(pulling, ast.expr)
        forms = thunk(pulling, "_flow_source"), thunk(pushing.body, "_flow_source", "_flow_list")
        return placed(helper("lazily", self.visit(source), *forms), node)

    def _filling(self, node: ast.ListComp | ast.GeneratorExp) -> ast.Lambda:
        """A function that gives each item to a `Collector`."""
        add, stops = (ast.Attribute(load("_flow_list"), name, ast.Load()) for name in ("add", "stops"))
        inner: ast.expr = ast.Call(add, [self.visit(node.elt)], [])
        for generator in reversed(node.generators):
            for test in reversed(generator.ifs):
                inner = helper("branch", self._site(test), self._test(test), thunk(inner), thunk(ast.Constant(None)))
            # A comprehension over one item binds the targets as the original does.
            binding = ast.comprehension(generator.target, ast.Tuple([load("_flow_item")], ast.Load()), [], 0)
            body = thunk(ast.ListComp(inner, [binding]), "_flow_item")
            is_new, items = ast.Constant(isinstance(generator.iter, ast.Call)), self.visit(generator.iter)
            inner = helper("for_loop", self._site(generator.iter), items, body, stops, constant(()), is_new)
        return thunk(inner, "_flow_list")
