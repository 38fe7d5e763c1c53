"""Seeded random programs that mix views, copies, layouts and writes.

A program is Python source, so a failing one can be read and pasted. Each line is kept only if eager runs it.
"""

import random

import torch

from tests.support import ramp

MOST_ELEMENTS = 400


class Program:
    def __init__(self, seed, *, dynamic=False, length=12):
        self.random, self.dynamic = random.Random(seed), dynamic
        self.shape = [self.random.randint(2, 4) for _ in range(self.random.randint(1, 4))]
        self.order = self.random.sample(range(len(self.shape)), len(self.shape)) if seed % 4 == 0 else None
        self.lines = []
        self.tensors = self._run(self.example())
        while len(self.lines) < length:
            self._try_line()

    def example(self, first_size=None):
        shape = [first_size or self.shape[0], *self.shape[1:]]
        return ramp(*shape) if self.order is None else torch.empty_permuted(shape, self.order).copy_(ramp(*shape))

    def __call__(self, x):
        return list(self._run(x).values())

    def __str__(self):
        return "\n".join([f"# t0: shape {self.shape}, layout {self.order}", *self.lines])

    def _run(self, x):
        tensors = {"t0": x}
        exec("\n".join(self.lines), {"torch": torch, "aten": torch.ops.aten, "prims": torch.ops.prims}, tensors)
        return tensors

    def _try_line(self):
        name = self.random.choice(list(self.tensors)[-4:] if self.random.random() < 0.7 else list(self.tensors))
        kind = self.random.choices([self._view, self._copy, self._write, self._by_address], [5, 3, 4, 1])[0]
        try:
            text = kind(name, self.tensors[name])
        except (ValueError, IndexError):  # no axis or element to choose
            return
        if text is None:
            return
        self.lines.append(text if kind == self._write else f"t{len(self.tensors)} = {text}")
        try:
            tensors = self._run(self.example())
            if max(tensor.numel() for tensor in tensors.values()) > MOST_ELEMENTS:
                raise RuntimeError("too large")
            self.tensors = tensors
        except (RuntimeError, IndexError, ValueError):
            self.lines.pop()

    def _axis(self, tensor):
        return self.random.randrange(max(tensor.ndim, 1)) - self.random.choice([0, tensor.ndim])

    def _shape_for(self, tensor):
        if self.dynamic:
            return [-1]
        sizes, rest = [], tensor.numel()
        while rest > 1 and len(sizes) < 3:
            sizes.append(self.random.choice([n for n in range(1, rest + 1) if rest % n == 0]))
            rest //= sizes[-1]
        return [*sizes, rest]

    def _view(self, t, tensor):
        one, other, pick = self._axis(tensor), self._axis(tensor), self.random.choice
        small = self.random.randint(1, 3)
        static_only = [
            f"{t}.split({small}, {one})[{pick([0, -1])}]",
            f"{t}.chunk(2, {one})[-1]",
            f"{t}.unbind({one})[{pick([0, -1])}]",
            f"{t}.squeeze()",
            f"{t}.diagonal({pick([-1, 0, 1])}, {one}, {other})",
            f"{t}.unfold({one}, {small}, {self.random.randint(1, 3)})",
            f"{t}.narrow({one}, 1, {small})",
            f"torch.view_as_real(torch.view_as_complex({t}))",
            f"torch.view_as_complex({t}).{pick(['real', 'imag'])}",
        ]
        return pick(
            [
                f"{t}.transpose({one}, {other})",
                f"{t}.permute({self.random.sample(range(tensor.ndim), tensor.ndim)})",
                f"{t}.movedim({one}, {other})",
                f"aten.slice({t}, {one}, {pick([None, 1, -2])}, {pick([None, -1, 3])}, {pick([1, 1, 2])})",
                f"{t}.select({one}, {pick([0, 1, -1])})",
                f"{t}.unsqueeze({one})",
                f"{t}.expand(2, *{t}.shape)",
                f"{t}.view({self._shape_for(tensor)})",
                f"{t}.reshape({self._shape_for(tensor)})",
                f"{t}.flatten({one})",
                f"{t}.contiguous()",
                f"{t}.contiguous(memory_format=torch.channels_last)",
                f"{t}.to(torch.{pick(['float32', 'float64'])})",
                f"{t}.detach()",
                f"torch.nn.functional.dropout({t}, training=False)",
                *([] if self.dynamic else static_only),
            ]
        )

    def _copy(self, t, tensor):
        pick, other = self.random.choice, self.random.choice(list(self.tensors))
        layout = f"memory_format=torch.{pick(['contiguous_format', 'preserve_format', 'channels_last'])}"
        return pick(
            [
                f"{t}.clone({layout})",
                f"prims.clone({t}, {layout})",
                f"torch.zeros_like({t}, {layout})",
                f"{t}.to(copy=True, {layout})",
                f"torch.view_copy({t}, {self._shape_for(tensor)})",
                f"torch.transpose_copy({t}, 0, -1)",
                f"{t} * 2",
                f"{t} + {other}",
                f"1 ** {t} + {t}",
                f"{t}.roll(1, {self._axis(tensor)})",
                f"{t}.flip({self._axis(tensor)})",
                f"torch.cat([{t}, {t}], {self._axis(tensor)})",
                f"{t}.sum({self._axis(tensor)}, keepdim=True)",
            ]
        )

    def _write(self, t, tensor):
        pick = self.random.choice
        # Eager's result is undefined where the destination overlaps itself or, in part, a source.
        other = f"{pick(list(self.tensors))}.clone()"
        fills = [f"{t}.fill_({self.random.randint(-9, 9)})", f"{t}.zero_()"]
        if _overlaps(tensor):
            return pick(fills)
        return pick(
            [
                pick(fills),
                f"{t}.add_({self.random.randint(10, 99)})",
                f"{t}.neg_()",
                f"{t}.sub_({other})",
                f"{t}.copy_({other})",
                f"{t}.masked_fill_({t} > 7, -1)",
                f"{t}.clamp_(-50, 50)",
                f"{t}[..., {pick(['0', '-1', '1:', '::2'])}] = {self.random.randint(-9, 9)}",
                f"{t}[torch.tensor([1, 0])] = {t}[:2].clone()",
                f"torch.mul({t}.clone(), 3, out={t})",
            ]
        )

    def _by_address(self, t, tensor):
        if self.dynamic:
            return f"{t}.as_strided({t}.shape[::-1], {t}.stride()[::-1])"
        sizes = [self.random.randint(1, 3) for _ in range(self.random.randint(1, 2))]
        strides = [self.random.randint(0, 4) for _ in sizes]
        window = f"{sizes}, {strides}, {self.random.choice([None, 0, 1, 2])}"
        choices = [f"{t}.as_strided({window})"] * 3 + [f"torch.as_strided_copy({t}, {window})"]
        if not _overlaps(torch.empty_strided(sizes, strides)) and not _overlaps(tensor):
            choices.append(f"torch.as_strided_scatter({t}, {t}.new_ones({sizes}), {window})")
        return self.random.choice(choices)


def _overlaps(tensor):
    places = torch.arange(10 * MOST_ELEMENTS).as_strided(tensor.shape, tensor.stride())
    return places.unique().numel() < places.numel()
