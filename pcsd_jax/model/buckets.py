"""The few padded lengths that programs are compiled for."""


def bucket(length: int, step: int) -> int:
    """Rounds up to a multiple of `step`, or of a larger power of two that adds at most a sixteenth."""
    while step * 32 < length:
        step *= 2
    return max(step, length + -length % step)
