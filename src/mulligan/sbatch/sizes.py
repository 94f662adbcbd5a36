"""Writing an amount of memory or time as sbatch takes it, never as less than it is."""

from math import ceil

from mulligan.model.resources import DAY, GIB, HOUR, MIB, MINUTE


def size_option(dimension: str, amount: int, is_per_cpu: bool = False) -> str:
    """Return the option that asks for so much `time`, or else `memory`, such as `--mem=8G`."""
    if dimension == "time":
        return f"--time={_format_time(amount)}"
    size = f"{amount // GIB}G" if amount % GIB == 0 else f"{ceil(amount / MIB)}M"
    return f"--mem-per-cpu={size}" if is_per_cpu else f"--mem={size}"


def _format_time(seconds: int) -> str:
    """Write a time limit, such as 1:30:00 or 2-00:00:00."""
    days, rest = divmod(ceil(seconds / MINUTE) * MINUTE, DAY)
    hours, rest = divmod(rest, HOUR)
    minutes = rest // MINUTE
    return f"{days}-{hours:02}:{minutes:02}:00" if days else f"{hours}:{minutes:02}:00"
