"""Tables that pdflatex compiles with graphicx alone, and that stay on the page."""

import re
import textwrap
import unicodedata

_ROWS = 30  # With the longest caption, these fill a page of the article class.
_NUMBER_WIDTH = 8  # in letters
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_COMMANDS = {
    **{letter: "\\" + letter for letter in "#$%&_{}"},
    **{letter: "{" + letter + "}" for letter in "[]*"},  # or the \\ of the row before would read them
    **{letter: rf"$\{name}$" for letter, name in _GREEK.items()},
    # LaTeX's default font encoding lacks these.
    **{letter: rf"{{\fontencoding{{T1}}\selectfont {letter}}}" for letter in "«»ÐðÞþĄąĐđĘęĮįŊŋŲų"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
}
_KNOWN_TO_PDFLATEX = re.compile(r"(?![ĦħĸĿŀŉŦŧſ])[ -\u017f\u0218-\u021b\u2013\u2014\u2018\u2019\u201c\u201d]")


def escape(text: str) -> str:
    """Return the LaTeX that prints one line of text as it is."""
    letters = "".join(map(_letter, unicodedata.normalize("NFC", text)))
    return re.sub(r"([-',])(?=\1)", r"\1{}", letters)  # or TeX would print --option with a dash


def floats(caption: str, header: list[str], rows: list[list[str]], is_number: list[bool]) -> str:
    """Set a table as `table*` floats. A float cannot break, so a long table is several with one number.

    Args:
        caption: Already escaped, like the cells.
        header: The columns' headings.
        rows: The cells.
        is_number: For each column, whether it holds numbers.
    """
    sides = ["r" if number else "l" for number in is_number]
    lines = [r"% Needs \usepackage{graphicx}."]
    for start in range(0, len(rows), _ROWS):
        body = [" & ".join(map(_cell, row, is_number)) + r" \\" for row in rows[start : start + _ROWS]]
        lines += [
            r"\begin{table*}",
            r"\centering\setlength{\tabcolsep}{3pt}",
            r"\addtocounter{table}{-1}\caption[]{Continued.}" if start else rf"\caption{{{caption}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(sides)}}}",
            r"\hline",
            " & ".join(map(_heading, header, sides)) + r" \\",
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _letter(letter: str) -> str:
    if letter in _COMMANDS or _KNOWN_TO_PDFLATEX.match(letter):
        return _COMMANDS.get(letter, letter)
    # pdflatex would stop at it. Only the engines that read Unicode have \Umathchar.
    return rf"{{\ifdefined\Umathchar {letter}\else[U+{ord(letter):04X}]\fi}}"


def _heading(text: str, side: str) -> str:
    """On several lines if it is much wider than a number, so that the table shrinks less."""
    lines = textwrap.wrap(text, _NUMBER_WIDTH, break_long_words=False, break_on_hyphens=False)
    stacked = r"\\".join(lines)
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{stacked}\end{{tabular}}" if len(lines) > 1 else text


def _cell(text: str, is_number: bool) -> str:
    return text.replace("-", "$-$") if is_number else text
