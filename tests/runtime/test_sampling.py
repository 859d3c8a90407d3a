import numpy as np
import pytest

from waferscale.common.errors import InputError
from waferscale.runtime.sampling import sample

LOGITS = np.log([0.1, 0.4, 0.2, 0.3]) - 100


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [
        (1.0, 1.0, [1, 4, 2, 3]),
        (0.5, 1.0, [1, 16, 4, 9]),
        (1.0, 0.65, [0, 4, 0, 3]),
        (1.0, 0.75, [0, 4, 2, 3]),
        (1.0, 1e-9, [0, 1, 0, 0]),
        (0.0, 1.0, [0, 1, 0, 0]),
        (1e-320, 1.0, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution_worked_by_hand(temperature, top_p, shares):
    rng = np.random.default_rng(0)
    counts = np.bincount([sample(LOGITS, temperature, top_p, rng) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, np.divide(shares, sum(shares)), atol=0.03)
    assert np.array_equal(counts == 0, np.equal(shares, 0))


def test_logits_that_are_not_finite_still_give_a_token():
    rng = np.random.default_rng(0)
    assert sample([-np.inf, 0.0, -np.inf], 1.0, 1.0, rng) == 1
    assert sample([0.0, np.inf], 1.0, 1.0, rng) == 1
    assert sample([np.nan, np.nan], 1.0, 1.0, rng) == 0


@pytest.mark.parametrize(("temperature", "top_p"), [(-1, 1), (np.nan, 1), (np.inf, 1), (1, 0), (1, 1.1), (1, np.nan)])
def test_bad_settings_are_refused(temperature, top_p):
    with pytest.raises(InputError, match=r"temperature|top-p"):
        sample(LOGITS, temperature, top_p, np.random.default_rng(0))
