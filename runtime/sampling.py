"""Choose the next token from logits."""

import numpy as np
from numpy.typing import ArrayLike

from waferscale.common.errors import InputError


def sample(logits: ArrayLike, temperature: float, top_p: float, rng: np.random.Generator) -> int:
    """Draw from the fewest most likely tokens whose probabilities reach `top_p`. Temperature 0 is greedy."""
    if not 0 <= temperature < np.inf:
        raise InputError(f"The temperature must be 0 (greedy) or a positive number, not {temperature}.")
    if not 0 < top_p <= 1:
        raise InputError(f"top-p must be above 0 and at most 1, not {top_p}.")
    scores = np.asarray(logits, np.float64)
    # Logits that overflowed define no distribution; the run goes on, so that its report can show them.
    if temperature == 0 or not np.isfinite(scores.max()):
        return int(scores.argmax())
    order = np.argsort(-scores, kind="stable")
    with np.errstate(over="ignore"):
        cumulative = np.cumsum(np.exp((scores[order] - scores.max()) / temperature))
    last = np.searchsorted(cumulative, top_p * cumulative[-1])
    return int(order[np.searchsorted(cumulative, rng.random() * cumulative[last])])
