"""The closed-loop model, against cases worked by hand and against the laws that any queue obeys."""

import random

import pytest

from waferscale.common.queueing import delays


def test_with_no_idle_time_every_prompt_delays_every_other_user():
    assert delays(users=5, output_len=100, step=2, idle=0, blocking=50) == (2, 0)


def test_prompts_that_fit_the_idle_time_delay_nobody_but_wait_for_the_tokens():
    # The other user's tokens hold the stage for 2 of every 10, so 8 of a prompt's own work take 10.
    assert delays(users=2, output_len=100, step=10, idle=6, blocking=8) == pytest.approx((0, 2))


def test_the_busiest_stage_is_never_used_for_more_than_all_of_the_time():
    rng = random.Random(0)
    for _ in range(500):
        users, output = rng.randint(1, 50), rng.randint(1, 500)
        decoding, blocking = rng.uniform(0.01, 1), 10 ** rng.uniform(-2, 3)
        times = []
        for step in (decoding, 1.1 * decoding, 3 * decoding, 50 * decoding):
            token, prompt = delays(users, output, step, step - decoding, blocking)
            times.append(blocking + prompt + output * (step + token))
        assert times == sorted(times)
        assert times[0] == pytest.approx(users * blocking + output * decoding)
