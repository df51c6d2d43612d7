"""Reads the kernel's files under /proc and /sys."""

from pathlib import Path

# Tests point this at another machine's files.
ROOT = Path("/")


def read(path: str | Path) -> str:
    """Returns a file's text, or an empty string if this machine has no such file."""
    try:
        return (ROOT / Path(path).relative_to("/")).read_text().strip()
    except OSError:
        return ""


def read_numbers(path: str) -> list[int]:
    """Reads a list such as 0-3,8."""
    ranges = (part.split("-") for part in read(path).split(",") if part[:1].isdigit())
    return [number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)]
