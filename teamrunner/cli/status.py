"""What the command tells the shell."""

from enum import IntEnum


class Status(IntEnum):
    DONE = 0
    NOT_DONE = 1
    WRONG_SETUP = 2
    INTERRUPTED = 130
