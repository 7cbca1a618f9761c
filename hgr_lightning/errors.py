"""The error that commands print as a short message, without a traceback."""

import errno
from collections.abc import Sequence

MAX_LISTED_ERRORS = 30


class UserError(ValueError):
    """An error that the user can fix. Its message names the cause and the fix."""


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def format_error_list(heading: str, errors: Sequence[str]) -> str:
    lines = [heading, *(f"  {error}" for error in errors[:MAX_LISTED_ERRORS])]
    if len(errors) > MAX_LISTED_ERRORS:
        lines.append(f"  ... and {len(errors) - MAX_LISTED_ERRORS} more")
    return "\n".join(lines)


def raise_if_errors(heading: str, errors: Sequence[str]) -> None:
    """Raise one UserError that lists all `errors`, if there are any."""
    if errors:
        raise UserError(format_error_list(heading, errors))


def format_cause(cause: object) -> str:
    """Return a library's error message on one line, truncated to 200 characters."""
    return " ".join(str(cause).split())[:200]


def format_error(error: UserError | OSError) -> str:
    if isinstance(error, UserError):
        return str(error)
    location = f": {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error.strerror}{location}). Free some space, then run the same command again."
    if error.errno in (errno.ENOSYS, errno.ENOLCK):
        return (
            f"The file system does not support flock ({error.strerror}{location}). "
            "Choose an `output` on one that does, or mount it with the `flock` option."
        )
    return f"{error.strerror or error}{location}"
