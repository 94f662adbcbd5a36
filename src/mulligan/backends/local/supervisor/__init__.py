"""The small, detached process that starts, limits and reaps a run's local attempts.

A controller sends it lines of JSON over a socket. It reports only by appending to its journal, which it keeps locked
for as long as it lives, and sends a byte back to say that there is news. So a controller can come and go at any time.

Linux counts this process's peak memory towards each child's, so it imports as little as it can.
"""

PROTOCOL = 2
CONNECTION_FD = 3  # It is started with this, and first receives on it the descriptors of its directory and journal.
WAKE_UP = b"\0"

# The files in its directory.
JOURNAL, SOCKET, STOP_REQUESTS, ERRORS = "journal", "socket", "stop", "errors"

# Marks every process of an attempt, even one that leaves its session.
KEY_VARIABLE = "MULLIGAN_KEY"
GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"

# Added to a log's name, for the file in which the attempt's wrappers say what they did.
REPORT_SUFFIX = ".report"

# A log that was cut has this many bytes of its start, then the mark, and then its end.
LOG_START_BYTES = 256 * 1024
GAP_MARK = b"\n[mulligan: %d bytes are left out here, to save space]\n"
