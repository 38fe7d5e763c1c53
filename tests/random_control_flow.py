"""Seeded programs as source files. They nest branches, loops, early exits, views and writes, with exceptions, helpers,
containers that alias, closures, generators, Python's numbers, state across calls and axes that broadcast.
"""

import importlib.util
import random

import torch

WIDTH = 4
# What `__init__` sets, and what `forward` starts with.
STATES = {
    "none": ("pass", "pass"),
    "counter": ("self.calls = 0", "self.calls += 1; k = self.calls % 3"),
    "average": ("self.last = None", "b = self.last = y % 3 if self.last is None else (self.last + y) % 5; b = b + 0"),
    "window": ("self.seen = collections.deque(maxlen=2)", "self.seen.append(y + 0); a = sum(self.seen) % 7"),
}
TENSORS, NUMBERS = ("a", "b", "c"), ("k", "m")

HELPERS = """
import collections, contextlib, itertools, math
import torch
def checked(t, bound):
    if t.sum() > bound:
        raise ValueError(f"{t.sum()} is above {bound}")
    return t + 1
def peak(t):
    if (t > 0).any():
        return t.max()
def capped(n, cap):
    return min(n, cap) if isinstance(n, int) else -1
def pairs(x):
    for i in range(len(x) - 1):
        yield x[i] - x[i + 1]
def bump(box, by):
    box["n"] = (box["n"] + by) % 11
"""


class _Writer:
    """Each of `a`, `b` and `c` is always a vector of WIDTH elements, and may be a view of another or of an input."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.loops, self.has_list = [], 0, self.random.random() < 0.4
        self.state = self.random.choices(list(STATES), [6, 2, 1, 1])[0]

    def tensor(self):
        return self.random.choice(TENSORS)

    def condition(self, depth=0):
        t, u, k, bound = self.tensor(), self.tensor(), self.random.choice(NUMBERS), self.random.randint(1, 4)
        simple = [
            f"{t}.sum() > {bound - 2}.5",
            f"{t}[{bound - 1}] < {u}[0]",
            f"({t} > {bound}.5).any()",
            f"x.shape[0] > {bound}",
            f"len(x) % 2 == {bound % 2}",
            f"{k} < {bound}",
            f"0 < {k} <= len(x)",
            f"{t}.max().item() > {bound}.5",
        ]
        if depth or self.random.random() < 0.7:
            return self.random.choice(simple)
        first, second = self.condition(1), self.condition(1)
        return self.random.choice([f"{first} and {second}", f"{first} or {second}", f"not {first}"])

    def simple(self, in_loop):
        t, u, v, k = self.tensor(), self.tensor(), self.tensor(), self.random.choice(NUMBERS)
        at, step = self.random.randrange(WIDTH), self.random.randint(1, 3)
        choices = [
            f"{t} = ({u} + {v}) % 7",
            f"{t} = {u} - {k}",
            f"{t} = {u}",
            f"{t} = {u}.clone()",
            f"{t} = {u}.flip(0)",
            f"{t} = {u}.view(2, 2).view(-1)",
            f"{t} = x[{self.random.choice([0, -1])}]",
            f"{t} = x[{k} % len(x)]",
            f"{t} = grid[:, {at}]",
            f"{t} = self.total",
            f"{t} = {u} if {self.condition(1)} else {v} + 1",
            f"{t}, {u} = {u}, {t}",
            f"{t} += {step}",
            f"{t}.neg_()",
            f"{t}[{at}] = {k}",
            f"{t}[1:3] -= {u}.sum() % 3",
            f"{t}.copy_({u} % 5)",
            f"grid[{at}] += 1",
            f"self.total.add_({u} % 2)",
            f"x[-1] += {step}",
            f"{k} += {step}",
            f"{k} = {self.random.choice(NUMBERS)} * 2 % 5",
            f"{k} = int({t}[{at}]) % 4",
            f"{t} = sum((row * {step} for row in x), y) % 5" if self.random.random() < 0.3 else f"{t} = x.sum(0) % 5",
            *[f"kept.append({t}{self.random.choice(['', ' + 1', '.clone()'])})"] * 4 * self.has_list,
        ]
        return self.random.choice(choices)

    def idiom(self):
        """Its lines."""
        t, u, k, bound = self.tensor(), self.tensor(), self.random.choice(NUMBERS), self.random.randint(1, 4)
        choices = [
            ["try:", f"    {t} = checked({u}, {bound})", "except ValueError:", f"    {k} += 1"],
            [
                "try:",
                f"    if {self.condition()}: raise KeyError",
                f"    {t} = {u} - 1",
                "except KeyError:",
                "    k = 1",
            ],
            ["try:", f"    {k} = {{0: 3, 1: 0, 4: 1}}[{k}]", "except KeyError:", f"    {k} = 2"],
            ["try:", f"    {k} = 6 // ({k} - 1) % 5", "except ZeroDivisionError:", f"    {k} = 0"],
            ["with contextlib.suppress(IndexError):", f"    {t} = {u} + x[{bound}]"],
            [f"assert {t}.sum() < {bound * 12}"],
            [f"if len(x) == 5 and {t}[0] > {bound}: raise RuntimeError('refused')"],
            [f"top = peak({u})", f"{t} = {u} if top is None else {u} - top"],
            [f"{k} = capped(x.shape[0], {bound})"],
            [f"{k} = {{'n2': 1, 'n5': 3}}.get(f'n{{len(x)}}', 0)"],
            [f"bump(same, {k})", f"{k} = box['n'] % 4"],
            [f"slots[{k} % 2] = {k} + {bound}", "m = both[0][0] % 4"],
            [f"grow({bound})"],
            [f"{t} = sum(pairs(x), {u}) % 5"],
            ["for step in pairs(x):", f"    if step[0] > {bound}: break", f"    {t} = ({t} + step) % 5"],
            [f"for row, sign in zip(x, itertools.cycle([1, -1])): {t} = ({t} + row * sign) % 5"],
            [f"{k} = int(math.floor({k} * 1.5 + len(x) / 4) % 5)"],
            [f"{k} = round({k} / 2) + (-{k} // 3) % 2 + min(2 ** len(x), 3)"],
            [f"{k} = x[:, 0].long().tolist().count({bound})"],
            [f"{t} = ({u} + (x * z).sum(0) + len(z)) % 7"],
        ]
        return self.random.choice(choices)

    def results(self):
        return f"return a + 0, b + 0, c + 0, grid + 0, k + m + total{', torch.stack(kept)' if self.has_list else ''}"

    def block(self, depth, in_loop):
        for _ in range(self.random.randint(1, 3) + 2 * (depth == 0)):
            roll = self.random.random() if depth < 3 else 1
            if roll < 0.25:
                self.branch(depth, in_loop)
            elif roll < 0.4 and self.loops < 3:
                self.loop(depth)
            elif self.random.random() < 0.25:
                for line in self.idiom():
                    self.add(depth, line)
            else:
                self.add(depth, self.simple(in_loop))

    def branch(self, depth, in_loop):
        self.add(depth, f"if {self.condition()}:")
        self.block(depth + 1, in_loop)
        if self.random.random() < 0.35:
            self.add(depth + 1, self.random.choice([self.results(), *["break", "continue"] * 2 * in_loop]))
        for header in (f"elif {self.condition()}:", "else:"):
            if self.random.random() < 0.3:
                self.add(depth, header)
                self.block(depth + 1, in_loop)

    def loop(self, depth):
        self.loops += 1
        i, t = f"i{self.loops}", self.tensor()
        headers = [
            [f"for {i} in range(len(x)):", f"{t} = {t} + x[{i}]"],
            [f"for {i} in range(1, x.shape[0], 2):", f"m = {i}"],
            [f"for {i} in reversed(range(len(x))):", f"{t} = x[{i}]"],
            [f"for {t} in x:"],
            [f"for {i}, row in enumerate(x):", f"{t} = row * {i} % 5"],
            [f"for row, {i} in zip(x, range(3)):", f"{t} = {t} - row"],
            [f"for {i} in range(2):"],
            [f"while {i} < 3 and ({self.condition()}):", f"{i} += 1"],
        ]
        header, *start = self.random.choice(headers)
        if header.startswith("while"):
            self.add(depth, f"{i} = 0")
        self.add(depth, header)
        for line in start:
            self.add(depth + 1, line)
        self.block(depth + 1, True)

    def add(self, depth, line):
        self.lines.append("    " * (depth + 2) + line)


def source_of(seed):
    writer = _Writer(seed)
    writer.block(0, False)
    return "\n".join(
        [
            HELPERS,
            "class Program(torch.nn.Module):",
            "    def __init__(self):",
            "        super().__init__()",
            f"        self.register_buffer('total', torch.ones({WIDTH}))",
            f"        {STATES[writer.state][0]}",
            "    def forward(self, x, y, z):",
            "        a, b, c, k, m, grid = y + 1, y * 2, y, 0, 2, torch.outer(y, y) % 3",
            "        kept, box, slots, total = [y - 1], {'n': 0}, [0, 1], 0",
            "        same, both = box, (slots, slots)",
            "        def grow(by):",
            "            nonlocal total",
            "            total += by",
            f"        {STATES[writer.state][1]}",
            *writer.lines,
            f"        {writer.results()}",
            "",
        ]
    )


def load(seed, folder):
    path = folder / f"program_{seed}.py"
    path.write_text(source_of(seed))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Program().eval()


def inputs(seed):
    """Whole numbers, so that no comparison depends on rounding. The first is the example."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randint(-4, 5, shape, generator=generator).float()

    sizes = zip((3, 1, 2, 4, 5, 6, 3, 2), (3, 4, 1, 4, 1, 6, 1, 2), strict=True)
    return [(draw(rows, WIDTH), draw(WIDTH), draw(others, WIDTH)) for rows, others in sizes]
