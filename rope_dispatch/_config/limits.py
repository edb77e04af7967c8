"""The sizes past which a config or a table is refused. Each is far above any real model's."""

from .._base.checks import check_flag

MAX_FILE_BYTES = 2**25
MAX_FILE_VALUES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 2**18  # keys and list items. One that several references share counts for each
MAX_CHARACTERS = 2**23  # of the strings, and of the full name of each key and item
MAX_KEY_LENGTH = 256
MAX_DIGITS = 1000
MAX_COUNT = 2**53  # of a size or a length, which must be exact as a float
MAX_LAYERS = 2**14
MAX_WIDTH = 2**16
MAX_AXES = 16
MAX_ENTRIES = 2**31
MAX_POSITIONS = 2**31 - 1


def check_limit(name: str, count: int, limit: int, unit: str) -> int:
    if count > limit:
        raise ValueError(f"{name} is past the limit of {limit} {unit}, which no real model comes near")
    return count


def check_width(name: str, width: int) -> int:
    return check_limit(name, width, MAX_WIDTH, "rotated channels")


def check_even_width(name: str, width: int) -> int:
    if width % 2 or not width:
        raise ValueError(f"{name} must be even and positive, got {width}")
    return check_width(name, width)


def check_length(width: int, max_positions: int, stored: bool) -> None:
    if not check_flag("stored", stored) and max_positions > MAX_POSITIONS:
        raise ValueError(f"max_positions must be below 2^31, got {max_positions}")
    if stored and width * max_positions > MAX_ENTRIES:
        raise ValueError(
            f"a table of {max_positions} positions by {width} channels has more than 2^31 entries; "
            f"set max_positions to the longest sequence you will run, at most {MAX_ENTRIES // width}, "
            "or pass stored=False"
        )
