"""The sites of branches and loops that the source does not spell out."""

import enum

from exporter.capture.signals import Place, Site
from exporter.capture.sources import user_location


class Implied(enum.IntEnum):
    """Stands for the column, so that each has graph breaks of its own on its line."""

    BY_A_CALL = -1  # as the loop of `sum`
    ITERATION = -2  # whether an unrolled loop has been left
    LOOP_TEST = -3  # whether a loop has been left before its test
    ROUND = -4  # one that is known to run
    NEXT_ITEM = -5  # whether an iterator is asked for it
    WHOLE_CALL = -6
    PHASE = -7  # which form the state in Python has
    AFTER_EXIT = -8  # whether a `break`, a `continue` or a `return` has come before
    OPTIONAL = -10  # whether a variable is None; it counts down for further variables
    EVERY_FORK = -1000  # it counts down for the first, the second and each further question of the line


def site_of(place: Place | None) -> Site:
    return Site(*place) if place else Site(*user_location(), Implied.BY_A_CALL)
