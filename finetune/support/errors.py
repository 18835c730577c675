"""Errors that the user can act on, and helpers for their messages. Commands print these errors with no traceback."""

import difflib
from collections.abc import Iterable


class _Explained(Exception):
    settled = False  # True once the ranks have decided which of them reports the error.


class UserError(_Explained):
    """A mistake in settings or data. The message names the cause and the fix.

    Commands print the message with no traceback. A script may catch the error.

    Example:
        >>> try:
        ...     learner = Learner("models/missing")
        ... except UserError as error:
        ...     print(error)
    """


class RunError(_Explained):
    """Training cannot go on, through no mistake of the user's. The message says what happened and what to try."""


class Echo(RunError):
    """This rank stops because another failed first, and that one has said why."""

    settled = True


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, with a leading space, or nothing if no choice is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: BaseException) -> str:
    """Return the start of another library's error message, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


class NotFinite(RunError):
    """A loss, a gradient or a weight is NaN or infinite. All ranks raise this together."""


class OutsideFailure(UserError):
    """A scorer or a server has failed. All ranks raise this together, so the run can save before it stops."""
