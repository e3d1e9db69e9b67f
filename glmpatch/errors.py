"""The base of every error that is meant for the user rather than for a developer."""


class GlmpatchError(Exception):
    """A problem that the user can fix. Entry points print its message with no traceback."""
