"""Choose the three shapes of `fd.batches`.

A *shape* is a vector: the slots for items, a capacity for each level of inner lists, and then for
each level a bound on the length of one list. What a batch *needs* is a vector of the same kind.
Work follows the capacities. Only `seq.scan` and what pads to the longest list follow the bounds.
"""

import numpy as np

_ROOM = 1.08  # The smallest shape of a shuffled pass, over the mean load of a batch.
CANDIDATES = 64  # How many cuts, or items to swap, a search tries. Its cost is the square of this.
# What a bound costs beside a capacity. It is low, since many models do not depend on the bounds.
_BOUND_COST = 0.1


def covering(needs: np.ndarray, worst: np.ndarray, bounds: int) -> np.ndarray:
    """Sort these batches by cost, and cut that order where it wastes least.

    The last shape is `worst`, which holds any batch. The last `bounds` entries are bounds.
    """
    prices = _prices(needs, bounds)
    shapes = np.maximum.accumulate(needs[np.argsort(needs @ prices, kind="stable")])
    cuts = _candidates(len(shapes))
    low, high = np.meshgrid(cuts, cuts, indexing="ij")
    cost = shapes @ prices
    rest = len(shapes) - 1 - high
    total = cost[low] * (low + 1) + cost[high] * (high - low) + (worst @ prices) * rest
    i, j = np.unravel_index(np.argmin(np.where(low <= high, total, np.inf)), total.shape)
    return np.array([shapes[cuts[i]], shapes[cuts[j]], worst])


def shuffled_capacities(loads: np.ndarray, slots: int) -> np.ndarray:
    """Capacities for the usual batch of `slots` items, for one with a large item, and for any."""
    worst = np.sort(loads, axis=0)[-slots:].sum(0)
    usual = loads.mean(0) * slots * _ROOM
    large = np.maximum(1.3 * usual, usual + loads.max(0))
    # Where one item outweighs a whole batch, the middle shape is better spent on common sizes.
    large = np.minimum(large, np.maximum(2 * usual, np.sqrt(usual * worst)))
    return aligned(np.minimum([usual, large, worst], worst))


def with_tight_bounds(shapes: np.ndarray, needs: np.ndarray, bounds: int) -> np.ndarray:
    """Lower the bounds of the first two shapes to what serves these batches best.

    A batch with a longer list then takes the next shape, and the others do not pay for that list.
    """
    if not bounds:
        return shapes
    prices = _prices(needs, bounds)
    longest = needs[:, -bounds:]
    options = np.maximum.accumulate(longest[np.argsort(longest @ prices[-bounds:])])
    options = options[_candidates(len(options))]
    tried = np.repeat(shapes[:2, None], len(options), axis=1)
    tried[..., -bounds:] = options
    fits = np.all(needs <= tried[:, :, None], axis=-1)  # [shape, option, batch]
    cost = (tried @ prices)[..., None]
    otherwise = np.where(fits[1], cost[1], shapes[2] @ prices)
    total = np.where(fits[0][:, None], cost[0][:, None], otherwise).sum(-1)
    i, j = np.unravel_index(np.argmin(total), total.shape)
    return np.array([tried[0, i], tried[1, j], shapes[2]])


def room_for_pairs(
    shapes: np.ndarray, needs: np.ndarray, squares: np.ndarray, worst: np.ndarray
) -> np.ndarray:
    """For each shape, a bound on each level's sum of squared lengths, which all pairs follow.

    It holds those of these batches that take the shape. The last shape's is `worst`, for any batch.
    """
    taken = np.argmax((needs[:, None] <= shapes).all(-1), axis=1)
    bounds = [squares[taken == i].max(0) if np.any(taken == i) else worst for i in range(2)]
    return aligned(np.array([*bounds, worst]))


def aligned(loads: np.ndarray) -> np.ndarray:
    """Rounded up to multiples of 8."""
    return np.maximum(-(-np.ceil(loads).astype(np.int64) // 8) * 8, 8)


def _prices(needs: np.ndarray, bounds: int) -> np.ndarray:
    """The cost of a unit of each entry of a shape, relative to what a batch usually needs."""
    sums = needs.shape[1] - bounds
    capacities = 1 / np.maximum(needs[:, :sums].mean(0), 1)
    return np.append(capacities, _BOUND_COST / np.maximum(np.median(needs[:, sums:], axis=0), 1))


def _candidates(count: int) -> np.ndarray:
    """Positions in a sorted list to cut at. Outliers are at its end, so each of those is tried."""
    spread = np.linspace(0, count - 1, CANDIDATES - 8).astype(int)
    return np.union1d(spread, np.arange(max(count - 8, 0), count))
