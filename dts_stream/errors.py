"""The one error that users are meant to see."""


class DtsError(ValueError):
    """A fault in the user's input or set-up. The message is one line: the cause and the remedy."""


def reason_for(error: Exception) -> str:
    """One short line on any other error."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
