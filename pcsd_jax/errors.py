"""The exceptions that end a command without a traceback."""


class UserError(Exception):
    """A problem that the user can mend. The message names the cause and the fix."""

    exit_status = 2


class DoesNotFit(UserError):
    """The run needs more memory than the hardware has."""

    exit_status = 3


class Stopped(Exception):
    """Raised on all hosts at one point, after a signal to any of them."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
