"""Errors that are meant for the user, and the safe quoting of foreign text in them."""


class GlmpatchError(Exception):
    """A problem that the user can fix. Entry points print its message with no traceback."""


def printable(text: object, limit: int = 300) -> str:
    """Shorten foreign text and escape what a terminal would act on."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)[: limit + 1])
    return shown if len(shown) <= limit else shown[:limit] + "..."
