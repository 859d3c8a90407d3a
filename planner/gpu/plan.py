"""A workload on one layout: whether it fits, its speed and what limits that."""

from dataclasses import dataclass, replace
from functools import cached_property

from waferscale.planner.explain import Formula, formula
from waferscale.planner.gpu import memory
from waferscale.planner.gpu.layout import Layout
from waferscale.planner.gpu.timing import Batch, PassTimer
from waferscale.planner.platform import Workload
from waferscale.planner.speed import Speed

_LIMITS = {
    "weight_read": "memory bandwidth (weights)",
    "cache_read": "memory bandwidth (cache)",
    "compute": "compute",
    "allreduce": "tensor-parallel allreduces",
    "all_to_all": "all-to-all between experts",
    "handover": "links between pipeline stages",
    "overhead": "fixed overheads",
}


@dataclass(frozen=True)
class GpuPlan:
    """Figures are worked out when they are asked for. Those of speed take it that the workload fits."""

    timer: PassTimer
    workload: Workload
    devices: int
    """This counts any GPUs that the layout leaves idle."""

    @property
    def layout(self) -> Layout:
        return self.timer.split.layout

    @cached_property
    def memory(self) -> memory.Memory:
        timer, workload = self.timer, self.workload
        return memory.memory(timer.split, timer.gpu, workload.users, workload.context, timer.kv_bytes)

    @property
    def fits(self) -> bool:
        return self.memory.headroom_bytes >= 0

    @property
    def most_users(self) -> int:
        """The memory of this layout holds this many users at this context."""
        return memory.most_users(self.timer.split, self.timer.gpu, self.workload.context, self.timer.kv_bytes)

    @property
    def longest_context(self) -> int:
        """The memory of this layout holds this context for these users. It may pass the model's own maximum."""
        return memory.longest_context(self.timer.split, self.timer.gpu, self.workload.users, self.timer.kv_bytes)

    @cached_property
    def speed(self) -> Speed:
        step_s, prompt_s = self._stall * self._decode_s, sum(self._added_by(1).values())
        together_s = prompt_s if self._together == 1 else sum(self._added_by(self._together).values())
        return Speed(self.workload.users, self.workload.output_len, step_s, prompt_s, together_s * self._overlap)

    @property
    def limit(self) -> str:
        """Name the largest part of a token's time."""
        return self.speed.limit({_LIMITS[term.name]: term.value for term in self._decode_terms})

    @property
    def formulas(self) -> tuple[Formula, ...]:
        """These formulas lead to the headroom and to the inputs of `speed`."""
        speed, parts = self.speed, {term.name: term.value for term in self._decode_terms}
        expression = " + ".join(parts) if self._stall == 1 else f"uneven * ({' + '.join(parts)})"
        added = {f"more_{name}": seconds for name, seconds in self._added_by(1).items() if seconds}
        cause = "prompt" if self._together == 1 else "prompt_in_each_group"
        known = {cause: speed.blocking_s / self._overlap, "overlap": self._overlap}
        return (
            *memory.memory_formulas(self.timer.split, self.memory, self.workload.users),
            *self._decode_terms,
            formula("step", expression, {"uneven": self._stall, **parts}, speed.step_s, "s"),
            Formula("prompt", " + ".join(added), added, speed.prompt_s, "s"),
            formula("blocking", f"{cause} * overlap", known, speed.blocking_s, "s"),
        )

    def pass_seconds(self, batch: Batch) -> float:
        """Time one forward pass of any mix of sequences and prompts, through all the pipeline stages."""
        return self.timer.seconds(batch)

    def step_seconds(self, new_tokens: int = 1) -> float:
        """Time a step that scores `new_tokens` for each user, as when a draft is verified, with no prompt in it."""
        return self._stall * self.pass_seconds(replace(self._decoding, new_tokens=new_tokens))

    def batch_seconds(self) -> float:
        """Time a static batch from start to end: all the prompts at once, then all the outputs in step."""
        prefill_s = self.pass_seconds(self._with_prompts(Batch(), self._decoding.sequences))
        return self._stall * (prefill_s + (self.workload.output_len - 1) * self._decode_s)

    @property
    def _microbatches(self) -> int:
        """Users travel through a pipeline in as many microbatches as there are stages, to keep them all busy."""
        return min(self.workload.users, self.layout.pipeline)

    @property
    def _stall(self) -> float:
        """This is above 1 when the microbatches queue for a stage that has more layers than the others."""
        return max(1.0, self._microbatches * self.timer.split.longest_share)

    @property
    def _together(self) -> float:
        """Engines start a prompt in each data-parallel group at once, since all the groups wait for any prompt."""
        return min(self._decoding.sequences, self.layout.attention_dp)

    @property
    def _overlap(self) -> float:
        """Each prompt holds up the other users for this share of the time that prompts add to a pass."""
        return self._stall / self._microbatches / self._together

    @cached_property
    def _decoding(self) -> Batch:
        return Batch(self.workload.users / self._microbatches, self.workload.mean_context)

    @cached_property
    def _decode_terms(self) -> list[Formula]:
        return self.timer.terms(self._decoding)

    @property
    def _decode_s(self) -> float:
        return sum(term.value for term in self._decode_terms)

    def _with_prompts(self, batch: Batch, prompts: float) -> Batch:
        cached = self.workload.prefix_len
        return replace(batch, prompts=prompts, prompt_len=self.workload.prompt_len - cached, prefix_len=cached)

    def _added_by(self, prompts: float) -> dict[str, float]:
        """Prompts ride along with a decode step, so they pay for no weights that the step reads anyway."""
        loaded = self.timer.terms(self._with_prompts(self._decoding, prompts))
        return {term.name: term.value - plain.value for term, plain in zip(loaded, self._decode_terms, strict=True)}
