"""The exit statuses to which a shell gives a meaning.

This module imports nothing, so that the command's entry point can use it without starting more slowly.
"""

CANNOT_EXECUTE_STATUS = 126
NOT_FOUND_STATUS = 127
SIGNAL_EXIT_BASE = 128  # A shell reports a command that signal N ended as this plus N.

# The `mulligan` command's own.
BAD_INPUT_STATUS = 2
BUSY_STATUS = 3
