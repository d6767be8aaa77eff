"""The one exception that commands show without a traceback."""


class UserError(Exception):
    """A problem that the user can mend. The message names the cause and the fix."""

    exit_status = 2


class DoesNotFit(UserError):
    """The run needs more memory than the hardware has."""

    exit_status = 3
