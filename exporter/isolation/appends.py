"""Which items of a shared list this thread has appended, so that those of other threads can stay."""

from __future__ import annotations

import collections
from collections.abc import Iterable


class Appends:
    def __init__(self) -> None:
        self._pending: list[tuple[list[object], int]] = []  # where each item is about to land
        self._ours: dict[int, dict[int, object] | None] = {}  # by the list's id; None once it changed in another way

    def note(self, holder: object, method: str) -> None:
        """Before this thread calls the method."""
        if type(holder) is not list or method != "append":
            self._ours[id(holder)] = None
        elif self._ours.setdefault(id(holder), {}) is not None:
            self._pending.append((holder, len(holder)))

    def settle(self) -> None:
        """Before any list is put back."""
        while self._pending:
            holder, place = self._pending.pop()
            self._adopt(holder, holder[place : place + 1])

    def note_filling(self, holder: object, contents: Iterable[object]) -> None:
        """Before the list gets these contents, as when the sides of a branch are merged."""
        if type(holder) is list:
            present = set(map(id, holder))
            self._adopt(holder, (item for item in contents if id(item) not in present))

    def _adopt(self, holder: object, items: Iterable[object]) -> None:
        if (ours := self._ours.get(id(holder))) is not None:
            ours.update({id(item): item for item in items})

    def undone(self, holder: object, before: Iterable[object], now: Iterable[object]) -> list[object] | None:
        """The list without this thread's additions. None if it has done anything else to it."""
        if (ours := self._ours.get(id(holder))) is None:
            return None
        earlier, kept = collections.Counter(map(id, before)), []
        for item in now:
            earlier[id(item)] -= 1
            if earlier[id(item)] >= 0 or id(item) not in ours:
                kept.append(item)
        return kept
