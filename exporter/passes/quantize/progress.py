"""A progress bar on standard error."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TypeVar

import rich.console
import rich.progress

Item = TypeVar("Item")


def tracked(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Shown on a terminal, unless the logger "exporter" is set above INFO."""
    logging.getLogger(__name__).info(description)
    console = rich.console.Console(stderr=True)
    is_hidden = not console.is_terminal or logging.getLogger("exporter").level > logging.INFO
    return rich.progress.track(items, "", total, console=console, transient=True, disable=is_hidden)
