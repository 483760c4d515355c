"""The docs' tables of scores are made from the specs. A failure prints the rows to paste."""

import re
from itertools import groupby
from pathlib import Path

from openstl_llmdiff.evaluation.scores import composites
from openstl_llmdiff.evaluation.verification import FAMILIES

PAGE = (Path(__file__).parents[2] / "docs" / "evaluation.md").read_text(encoding="utf-8")


def rows(specs):
    """Keys, unit, best value and definition. Scores with one definition share a row."""
    for definition, group in groupby(specs, lambda spec: spec.definition):
        group = list(group)
        keys = [f"`{spec.name}`" for spec in group]
        units = dict.fromkeys(spec.unit for spec in group if spec.unit)
        directions = {True: "low", False: "high", None: ""}
        best = dict.fromkeys(str(spec.ideal or directions[spec.lower_is_better]) for spec in group)
        listed = ", ".join(keys) if len(keys) < 4 else f"{keys[0]} ... {keys[-1]}"
        yield f"| {listed} | {', '.join(units)} | {', '.join(best)} | {definition} |"


def documented(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n#")[0]
    return [line for line in section.splitlines() if line.startswith("| `")]


def test_the_table_of_scores_says_what_the_specs_say():
    table = documented("Scores")
    families = dict.fromkeys(re.match(r"\| `(\w+)`", row)[1] for row in table)
    assert {"csi", "error", "crps"} <= families.keys()
    wanted = [f"| `{name}` {row}" for name in families for row in rows(FAMILIES[name].specs)]
    assert table == wanted, "\n".join(wanted)


def test_the_table_of_hindcast_scores_says_what_the_specs_say():
    families = [x for x in vars(composites).values() if getattr(x, "__module__", "") == composites.__name__]
    wanted = [row for family in families for row in rows(getattr(family, "specs", ()))]
    assert documented("Scores of whole composites") == wanted, "\n".join(wanted)
