"""The one error that means "your input is at fault"."""


class InputError(ValueError):
    """A file or an argument cannot be used. The message names it and the cause, on one line."""
