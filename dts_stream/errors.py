"""The one error that users are meant to see."""


class DtsError(ValueError):
    """A fault in the user's input or set-up. The message is one line: the cause and the remedy."""
