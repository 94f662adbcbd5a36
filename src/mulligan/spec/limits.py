"""The most that is read. Each limit is far above real use, and stops a runaway file before it fills the memory."""

from mulligan.model.resources import MIB

JOBS_FILE_BYTES = 64 * MIB
TABLE_BYTES = 256 * MIB  # For a workbook, this is its size once unzipped.
JOBS = 1_000_000
TOO_MANY_JOBS = "this passes the limit of {:,} jobs. Split the run."
DEPENDENCIES = 10_000_000
SECTIONS = 1_000
COLUMNS = 1_000
CELLS = 20_000_000
CELL_BYTES = 100_000  # Linux refuses a variable or an argument over 128K.
LINE_LENGTH = 1_000_000
NAME_LENGTH = 1_000
NESTING = 50
VALUES = 10_000_000  # In a jobs file, with every alias written out.
INHERITED_VALUES = 50_000_000  # The values under `defaults`, times the items under `jobs`.
CHARACTERS_PER_VALUE = 100  # Longer text counts as several values.
