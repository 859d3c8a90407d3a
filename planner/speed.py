"""From the time of a step and of a prompt to what users see. Wafers and GPUs share these formulas."""

from collections.abc import Mapping
from dataclasses import dataclass

from waferscale.common.queueing import Delays, delays
from waferscale.planner.explain import Formula, formula


@dataclass(frozen=True)
class Speed:
    """The speeds are means over a request, while `users` requests are always in flight."""

    users: int
    output_len: int
    step_s: float
    """This is the time of one decode step of every user."""
    prompt_s: float
    """The prefill of a prompt takes this long if nothing is in its way."""
    blocking_s: float
    """A prompt holds up each other user this long. In a pipeline, that is less than its own wait."""
    tokens_per_step: float = 1.0
    idle_s: float = 0.0
    """A pipeline's busiest stage is idle for this much of each step, which prompts use before they delay anyone."""

    @property
    def _delays(self) -> Delays:
        step_s, idle_s = self.step_s / self.tokens_per_step, self.idle_s / self.tokens_per_step
        return delays(self.users, self.output_len, step_s, idle_s, self.blocking_s)

    @property
    def own_prompt_s(self) -> float:
        """A user waits this long for their own prompt, whose chunks give way to other users' tokens."""
        return self.prompt_s + self._delays.prompt

    @property
    def first_token_s(self) -> float:
        """This is the TTFT with no other prompt queued ahead."""
        return self.own_prompt_s + self.step_s

    @property
    def burst_first_token_s(self) -> float:
        """This is the mean TTFT if every user's prompt arrives at once. A busy server mostly lies between the two."""
        return self.first_token_s + (self.users - 1) / 2 * self.blocking_s

    @property
    def other_prompts_s(self) -> float:
        """Other users' prompts add this much to the TPOT."""
        return self._delays.token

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
    def request_s(self) -> float:
        """This is the time of a whole request, from sending the prompt to the last token."""
        return self.own_prompt_s + self.output_len * self.token_s

    @property
    def total_tokens_per_s(self) -> float:
        """This is the output rate of all users, including the wait for each one's own prompt."""
        return self.users * self.output_len / self.request_s

    def limit(self, step_parts_s: Mapping[str, float]) -> str:
        """Name the largest part of a token's time, given the parts of a step."""
        parts = {**step_parts_s, "other users' prompts": self.other_prompts_s * self.tokens_per_step}
        return max(parts, key=parts.__getitem__)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        offered_s = (self.users - 1) * self.blocking_s / self.output_len
        decoding_s = (self.step_s - self.idle_s) / self.tokens_per_step * (self.users - 1) / self.users
        known = {
            "users": self.users,
            "output_len": self.output_len,
            "step": self.step_s,
            "idle": self.idle_s,
            "prompt": self.prompt_s,
            "blocking": self.blocking_s,
            "tokens_per_step": self.tokens_per_step,
            "offered": offered_s,
            "other_prompts": self.other_prompts_s,
            "token": self.token_s,
            "decoding": decoding_s,
            "own_prompt": self.own_prompt_s,
            "first_token": self.first_token_s,
            "burst_first_token": self.burst_first_token_s,
        }
        each = "" if self.tokens_per_step == 1 else " / tokens_per_step"
        offered, token = "(users - 1) * blocking / output_len", f"step{each} + other_prompts"
        if self.idle_s and offered_s:
            prompt = "own_prompt"
            times = {
                "offered": offered,
                "other_prompts": f"max(0, offered - idle{each})",
                "token": token,
                "decoding": f"(step - idle){each} * (users - 1) / users",
                prompt: "prompt + blocking * (1 - other_prompts / offered) * decoding / (token - decoding)",
            }
        else:
            prompt, times = "prompt", {"other_prompts": offered, "token": token}
        times |= {"first_token": f"{prompt} + step", "burst_first_token": "first_token + (users - 1) / 2 * blocking"}
        return (
            *(formula(name, expression, known, known[name], "s") for name, expression in times.items()),
            formula("per_user", "1 / token", known, self.tokens_per_s, "tokens/s"),
            formula("total", f"users / (token + {prompt} / output_len)", known, self.total_tokens_per_s, "tokens/s"),
        )
