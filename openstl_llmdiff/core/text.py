"""Phrases that many messages share."""


def counted(number: int, thing: str) -> str:
    """A number with its noun, as in "1 frame" and "2 frames"."""
    return f"{number} {thing}" if number == 1 else f"{number} {thing}s"
