"""The one error that means "your input is at fault"."""


class InputError(ValueError):
    """Raised when a file or an argument cannot be used. The message is one line, and names the input and the cause."""
