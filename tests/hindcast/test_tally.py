import numpy as np

from openstl_llmdiff.hindcast.tally import Tally


def case(number, error):
    def result(crps):
        return {"scores": {"crps_log": crps}, "totals": {"count": [[1, number]]}, "picture": {"truth": "..."}}

    return {"time": f"{number:03}", "outcome": "scored", "forecast": result(error), "persistence": result(1)}


def test_many_cases_leave_their_sums_and_only_the_pictures_of_the_extremes():
    errors = np.random.default_rng(0).permutation(100).tolist()
    halves = [Tally(["forecast", "persistence"]) for _ in range(2)]
    for number, error in enumerate(errors):
        halves[number % 2].add(case(number, error))
    whole = Tally.merged(halves)
    assert [kept["forecast"]["scores"]["crps_log"] for kept in whole.cases] == errors
    assert whole.totals["forecast"]["count"].tolist() == [[100, 4950]]
    assert not any("totals" in kept["forecast"] for kept in whole.cases)
    pictured = {
        kept["forecast"]["scores"]["crps_log"] for kept in whole.cases if "picture" in kept["forecast"]
    }
    assert pictured >= {0, 1, 2, 97, 98, 99} and len(pictured) <= 12
