"""How a lowering declines."""


class Unsupported(Exception):
    """This call cannot be lowered exactly. The message gives the cause; the caller adds the op and the source line."""
