"""The exception that commands print as a message, without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


def format_truncated_list(names: Iterable[str], limit: int = 10) -> str:
    """Joins the first `limit` names for a message, and counts the others."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
