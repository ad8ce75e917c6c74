"""Run a fixed sample of a costly test's cases, unless `FUNCTAD_ALL_CASES=1` asks for them all.

Nearly all of a test's time goes to compiling, so it follows the number of cases. Mark a test
`sampled` to run just enough of its cases that each value of each parameter occurs, or `sampled(n)`
to run `n` of them. Do not mark a table in which each row checks a promise of its own.
"""

import collections
import itertools
import os

ALL_CASES = os.environ.get("FUNCTAD_ALL_CASES") == "1"


def how_many(usually, at_most):
    """The number of random examples, for a test that draws them itself."""
    return at_most if ALL_CASES else usually


def left_out(items):
    """The cases of `sampled` tests that are not in their test's sample."""
    by_test = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not ALL_CASES:
            by_test[item.parent, item.originalname].append(item)
    for cases in by_test.values():
        values = [[(name, id(x)) for name, x in case.callspec.params.items()] for case in cases]
        chosen = sample(values, *cases[0].get_closest_marker("sampled").args)
        yield from (case for i, case in enumerate(cases) if i not in chosen)


def sample(cases, count=None):
    """The indices of some cases. Each brings the most new values, and then new pairs of values."""
    chosen = set()
    seen = set()

    def news(i):
        return [len(set(itertools.combinations(cases[i], n)) - seen) for n in (1, 2)]

    while len(chosen) < min(count or len(cases), len(cases)):
        best = max((i for i in range(len(cases)) if i not in chosen), key=news)
        if count is None and not news(best)[0]:
            break
        chosen.add(best)
        seen.update(*(itertools.combinations(cases[best], n) for n in (1, 2)))
    return chosen
