"""Phrases that many messages share, and users' text made safe to show."""


def counted(number: int, thing: str) -> str:
    """A number with its noun, as in "1 frame" and "2 frames"."""
    return f"{number} {thing}" if number == 1 else f"{number} {thing}s"


def one_line(text: str) -> str:
    """Replace line breaks and other unprintable characters by single spaces."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return " ".join(printable.split())


def csv_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = one_line(text)
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text
