"""Serving on wafers. Every figure comes from the mapper and the cycle model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from waferscale.common.limits import MAX_WAFERS
from waferscale.mapper.capacity import largest_batch, longest_context
from waferscale.mapper.diagnose import NoFit
from waferscale.mapper.driver import fewest_wafers, fits, map_problem
from waferscale.mapper.problem import Mapping, MappingProblem
from waferscale.mapper.schedule import Phase, decode_phase, prefill_phase
from waferscale.planner.explain import formula
from waferscale.planner.platform import Capacity, ReplicaMemory, ServingEstimate, Shortage, Workload
from waferscale.planner.speed import Speed

_SHARED_STAGE = "the slowest stage, which all users share"
_CROWDED = "The SRAM is nearly full, which leaves the mapper little choice. One more wafer may be much faster."
_CROWDED_FILL = 0.85


@dataclass(frozen=True)
class OnWafers:
    template: MappingProblem
    """Its context, batch and wafers are replaced for each question."""
    objective: str | None
    """None takes whichever of `latency` and `throughput` serves each user faster."""
    causes: dict[str, str]
    """The cycle model's causes, in words."""

    def problem(self, workload: Workload, devices: int | None) -> MappingProblem:
        return replace(self.template, context=workload.context, batch=workload.users, wafers=devices)

    def fewest(self, workload: Workload) -> int | None:
        return fewest_wafers(self.problem(workload, None))

    def fits(self, workload: Workload, devices: int) -> bool:
        return fits(self.problem(workload, devices))

    def serve(self, workload: Workload, devices: int | None) -> ServingEstimate:
        # A lone user never queues for a stage, so nothing beats the least pipeline latency.
        objective = self.objective or ("latency" if workload.users == 1 else "throughput")
        problem = replace(self.problem(workload, devices), objective=objective)
        mapping = _mapped(problem)
        decode = decode_phase(mapping, workload.mean_context, workload.users)
        estimate = self._estimate(mapping, decode, workload)
        if self.objective or workload.users == 1 or decode.tpot_cycles > decode.times[0].cycles:
            return estimate
        # No user queues, so fewer and longer stages may pay.
        mapping = _mapped(replace(problem, objective="latency", wafers=estimate.devices))
        other = decode_phase(mapping, workload.mean_context, workload.users)
        # A prompt is slow to time. It blocks for about as much longer as the stages are busier, and half that is safe.
        busier = max(1.0, other.stage_cycles.max() / decode.stage_cycles.max() / 2)
        if (
            other.tpot_cycles / problem.hardware.clock_hz + busier * estimate.speed.other_prompts_s
            >= estimate.speed.token_s
        ):
            return estimate
        return min(estimate, self._estimate(mapping, other, workload), key=lambda each: each.speed.token_s)

    def capacity(self, workload: Workload, devices: int, most_context: int) -> Capacity:
        problem = self.problem(workload, devices)
        return Capacity(
            longest_context(problem, most_context, problem.context), largest_batch(problem, known=problem.batch)
        )

    def sizes(self, fewest: int) -> Sequence[int]:
        return sorted({min(count, MAX_WAFERS) for count in (fewest, fewest + 1, -(-3 * fewest // 2), 2 * fewest)})

    def _estimate(self, mapping: Mapping, decode: Phase, workload: Workload) -> ServingEstimate:
        problem, latency = mapping.problem, decode.times[0]
        clock, devices = problem.hardware.clock_hz, problem.wafers or mapping.wafers
        prompt = prefill_phase(mapping, workload.prompt_len - 1)
        # While a prompt streams through, its slowest stage is full, and every other user's token must pass that stage.
        blocking = float(prompt.stage_cycles.max()) if prompt.passes else 0.0
        speed = Speed(
            workload.users,
            workload.output_len,
            step_s=decode.tpot_cycles / clock,
            prompt_s=prompt.fill_cycles / clock,
            blocking_s=blocking / clock,
        )
        memory = _memory(decode, devices)
        causes = {cause: cycles for cause, cycles in latency.by_cause.items() if cycles}
        parts_s = {self.causes[cause]: cycles / clock for cause, cycles in causes.items()}
        known = {
            "sram": memory.capacity_bytes,
            "weights": memory.weight_bytes,
            "cache": memory.cache_bytes,
            "reserve": memory.reserve_bytes,
            "pipeline_latency": latency.cycles,
            "busiest_stage": float(decode.stage_cycles.max()),
            "prompt_fill": prompt.fill_cycles,
            "prompt_busiest_stage": blocking,
            "clock": clock,
        }
        formulas = (
            formula("headroom", "sram - weights - cache - reserve", known, memory.headroom_bytes, "B"),
            formula("pipeline_latency", " + ".join(causes), causes, latency.cycles, "cycles"),
            formula("step", "max(pipeline_latency, busiest_stage) / clock", known, speed.step_s, "s"),
            formula("prompt", "prompt_fill / clock", known, speed.prompt_s, "s"),
            formula("blocking", "prompt_busiest_stage / clock", known, speed.blocking_s, "s"),
        )
        stages = f"{len(mapping.stages):,} stages" if len(mapping.stages) > 1 else "1 stage"
        idle = f"The best mapping uses {mapping.wafers:,} of the {devices:,} wafers. All of them are paid for."
        crowded = problem.needed_bytes > _CROWDED_FILL * devices * problem.wafer_bytes
        return ServingEstimate(
            workload=workload,
            devices=devices,
            layout=f"{stages}, {problem.objective} objective",
            objective=problem.objective,
            memory=memory,
            speed=speed,
            limit=speed.limit({_SHARED_STAGE: speed.step_s} if decode.tpot_cycles > latency.cycles else parts_s),
            formulas=formulas,
            notes=tuple(note for note, holds in ((idle, mapping.wafers < devices), (_CROWDED, crowded)) if holds),
            verify_s=lambda tokens: _verify_cycles(mapping, workload, tokens) / clock,
        )


def _mapped(problem: MappingProblem) -> Mapping:
    try:
        return map_problem(problem)
    except NoFit as error:
        raise Shortage(**vars(error.failure)) from None


def _memory(decode: Phase, wafers: int) -> ReplicaMemory:
    program = decode.passes[0].program
    hardware, cores = program.hardware, wafers * program.hardware.cores
    weights, cache = (
        sum(stage.bytes_of(use) * stage.region.cores for stage in program.stages) for use in ("weights", "cache")
    )
    used = sum((stage.end - hardware.code_reserve_bytes) * stage.region.cores for stage in program.stages)
    reserve = used - weights - cache + cores * hardware.code_reserve_bytes
    capacity = cores * hardware.sram_bytes
    return ReplicaMemory("all wafers", capacity, weights, cache, reserve, capacity - weights - cache - reserve)


def _verify_cycles(mapping: Mapping, workload: Workload, tokens: int) -> float:
    """Each token is scored as a user's own would be. A round ends when a user's last one has left the pipeline."""
    alone = decode_phase(mapping, workload.mean_context, tokens)
    if workload.users == 1:
        return alone.fill_cycles
    return max(alone.fill_cycles, decode_phase(mapping, workload.mean_context, tokens * workload.users).tpot_cycles)
