"""From the time of a step and of a prompt to what users see. Wafers and GPUs share these formulas."""

from collections.abc import Mapping
from dataclasses import dataclass

from waferscale.planner.explain import Formula, formula


@dataclass(frozen=True)
class Speed:
    """The speeds are means over a request, while `users` requests are always in flight."""

    users: int
    output_len: int
    step_s: float
    """This is the time of one decode step of every user."""
    prompt_s: float
    """A user waits this long for the prefill of their own prompt."""
    blocking_s: float
    """A prompt holds up each other user this long. In a pipeline, that is less than its own wait."""
    tokens_per_step: float = 1.0

    @property
    def first_token_s(self) -> float:
        """This is the TTFT with no other prompt queued ahead."""
        return self.prompt_s + self.step_s

    @property
    def burst_first_token_s(self) -> float:
        """This is the mean TTFT if every user's prompt arrives at once. A busy server mostly lies between the two."""
        return self.first_token_s + (self.users - 1) / 2 * self.blocking_s

    @property
    def other_prompts_s(self) -> float:
        """Other users' prompts add this much to the TPOT."""
        return (self.users - 1) * self.blocking_s / self.output_len

    @property
    def token_s(self) -> float:
        return self.step_s / self.tokens_per_step + self.other_prompts_s

    @property
    def ms_per_token(self) -> float:
        return 1000 * self.token_s

    @property
    def tokens_per_s(self) -> float:
        return 1 / self.token_s

    @property
    def total_tokens_per_s(self) -> float:
        """This is the output rate of all users, including the wait for each one's own prompt."""
        return self.users / (self.token_s + self.prompt_s / self.output_len)

    def limit(self, step_parts_s: Mapping[str, float]) -> str:
        """Name the largest part of a token's time, given the parts of a step."""
        parts = {**step_parts_s, "other users' prompts": self.other_prompts_s * self.tokens_per_step}
        return max(parts, key=parts.__getitem__)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        known = {
            "users": self.users,
            "output_len": self.output_len,
            "step": self.step_s,
            "prompt": self.prompt_s,
            "blocking": self.blocking_s,
            "tokens_per_step": self.tokens_per_step,
            "first_token": self.first_token_s,
            "other_prompts": self.other_prompts_s,
            "token": self.token_s,
        }
        step = "step" if self.tokens_per_step == 1 else "step / tokens_per_step"
        burst = "first_token + (users - 1) / 2 * blocking"
        return (
            formula("first_token", "prompt + step", known, self.first_token_s, "s"),
            formula("burst_first_token", burst, known, self.burst_first_token_s, "s"),
            formula("other_prompts", "(users - 1) * blocking / output_len", known, self.other_prompts_s, "s"),
            formula("token", f"{step} + other_prompts", known, self.token_s, "s"),
            formula("per_user", "1 / token", known, self.tokens_per_s, "tokens/s"),
            formula("total", "users / (token + prompt / output_len)", known, self.total_tokens_per_s, "tokens/s"),
        )
