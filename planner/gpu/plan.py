"""A model, a GPU and a workload in; the fit, the speed and what limits it out."""

from bisect import bisect_left
from dataclasses import dataclass, field

from waferscale.common.limits import MAX_BATCH, MAX_CONTEXT, MAX_DEVICES
from waferscale.common.names import choose
from waferscale.common.units import parse_count
from waferscale.models.quantization.formats import FORMATS
from waferscale.models.sizes import kv_elements, weight_bytes
from waferscale.models.spec import ModelSpec
from waferscale.planner.explain import Formula, formula
from waferscale.planner.gpu.device import Gpu
from waferscale.planner.gpu.memory import Memory, longest_context, memory, memory_formulas, most_users
from waferscale.planner.gpu.split import Split, splits
from waferscale.planner.gpu.timing import Batch, pass_seconds, pass_terms
from waferscale.planner.speed import Speed

_KV_DTYPES = ("fp32", "fp16", "bf16", "fp8")
_LIMITS = {
    "weight_read": "memory bandwidth (weights)",
    "cache_read": "memory bandwidth (cache)",
    "compute": "compute",
    "allreduce": "tensor-parallel allreduces",
    "handover": "links between pipeline stages",
    "overhead": "fixed overheads",
}


@dataclass(frozen=True)
class GpuPlan:
    gpu: Gpu
    users: int
    prompt_len: int
    output_len: int
    kv_dtype: str
    split: Split = field(repr=False)
    memory: Memory
    longest_context: int
    """For these users on this many GPUs, by memory alone: it may pass the model's own maximum."""
    most_users: int
    """At this context on this many GPUs."""
    speed: Speed | None
    """None if the model does not fit."""
    limit: str
    """The largest part of a token's time, or what ran out."""
    formulas: tuple[Formula, ...] = field(repr=False)
    """Those that lead to the inputs of `speed`."""

    @property
    def fits(self) -> bool:
        return self.memory.headroom_bytes >= 0

    @property
    def devices(self) -> int:
        return self.split.tensor * self.split.pipeline


def plan_gpu(
    spec: ModelSpec,
    gpu: Gpu,
    *,
    prompt_len: int,
    output_len: int,
    users: int = 1,
    context: int | None = None,
    devices: int | None = None,
    tensor: int | None = None,
    kv_dtype: str | None = None,
) -> GpuPlan:
    """Serve one copy of the model. A plan that does not fit is returned, with its shortfall.

    Without `devices`: the fewest that fit, in whole nodes past the first. Without `tensor`: the widest tensor
    parallelism within a node that fits, and pipeline stages for the rest. Without `context`: cache for
    the prompt and the output.
    """
    users = parse_count(users, "--batch", most=MAX_BATCH)
    prompt_len = parse_count(prompt_len, "--prompt-len", most=MAX_CONTEXT)
    output_len = parse_count(output_len, "--output-len", most=MAX_CONTEXT)
    tensor = None if tensor is None else parse_count(tensor, "tensor parallelism", most=MAX_DEVICES)
    kv_dtype = _choose_kv_dtype(spec, kv_dtype)
    context, kv_bytes = context or prompt_len + output_len, _element_bytes(kv_dtype)
    if devices is None:
        devices = _fewest_devices(spec, gpu, tensor, users, context, kv_bytes)

    options = splits(spec, parse_count(devices, "--devices", most=MAX_DEVICES), gpu.node_devices, tensor)
    # The first that fits, or else the nearest miss.
    split = max(options, key=lambda option: min(0, memory(option, gpu, users, context, kv_bytes).headroom_bytes))
    held = memory(split, gpu, users, context, kv_bytes)
    formulas = memory_formulas(held, users)
    if held.headroom_bytes >= 0:
        speed, timings = _speed(split, gpu, users, prompt_len, output_len, kv_bytes)
        limit = speed.limit({_LIMITS[term.name]: term.value for term in timings if term.name in _LIMITS})
        formulas += timings
    else:
        culprit = "cache" if held.needed_bytes - held.cache_bytes <= held.capacity_bytes else "weights"
        speed, limit = None, f"memory capacity ({culprit})"
    longest = max(longest_context(option, gpu, users, kv_bytes) for option in options)
    most = max(most_users(option, gpu, context, kv_bytes) for option in options)
    return GpuPlan(gpu, users, prompt_len, output_len, kv_dtype, split, held, longest, most, speed, limit, formulas)


def step_seconds(plan: GpuPlan, new_tokens: int = 1) -> float:
    """One step that scores `new_tokens` for each user, as when a draft is verified. Other prompts are left out."""
    new_tokens = parse_count(new_tokens, "tokens in a step", most=MAX_CONTEXT)
    batch = Batch(_group_size(plan.split, plan.users), plan.prompt_len + plan.output_len // 2, new_tokens)
    return _stall(plan.split, plan.users) * pass_seconds(plan.split, plan.gpu, batch, _element_bytes(plan.kv_dtype))


def batch_seconds(plan: GpuPlan) -> float:
    """From start to end of a static batch: all the prompts at once, then all the outputs in step."""
    batch = Batch(prompts=_group_size(plan.split, plan.users), prompt_len=plan.prompt_len)
    prefill_s = pass_seconds(plan.split, plan.gpu, batch, _element_bytes(plan.kv_dtype))
    return _stall(plan.split, plan.users) * prefill_s + (plan.output_len - 1) * step_seconds(plan)


def _choose_kv_dtype(spec: ModelSpec, name: str | None) -> str:
    # Gains are never quantised, so their type is the one that the model computes in.
    return spec.ops[0].vector_format.name if name is None else choose(name, _KV_DTYPES, "--kv-dtype")


def _element_bytes(dtype: str) -> int:
    return FORMATS[dtype].bits // 8


def _fewest_devices(spec: ModelSpec, gpu: Gpu, tensor: int | None, users: int, context: int, kv_bytes: int) -> int:
    """The first count that fits, of a list that the workload does not change: more load never needs fewer GPUs.

    The list ends at one group for each layer, which is the answer when nothing fits.
    """
    group = tensor or gpu.node_devices
    counts: list[int] = [] if tensor else list(range(1, group))
    counts += range(group, min(group * spec.layers, MAX_DEVICES) + 1, group)

    def fits(count: int) -> bool:
        options = splits(spec, count, gpu.node_devices, tensor)
        return any(memory(option, gpu, users, context, kv_bytes).headroom_bytes >= 0 for option in options)

    if not fits(counts[-1]):
        return counts[-1]
    least_bytes = weight_bytes(spec) + users * kv_elements(spec, context) * kv_bytes
    return next(filter(fits, counts[bisect_left(counts, least_bytes / (gpu.memory_bytes - gpu.reserve_bytes)) :]))


def _group_size(split: Split, users: int) -> float:
    """Users travel through a pipeline in as many groups as there are stages, to keep them all busy."""
    return users / min(users, split.pipeline)


def _stall(split: Split, users: int) -> float:
    """Above 1 when the groups queue for a stage that has more layers than the others."""
    return max(1.0, min(users, split.pipeline) * split.longest_share)


def _speed(
    split: Split, gpu: Gpu, users: int, prompt_len: int, output_len: int, kv_bytes: int
) -> tuple[Speed, tuple[Formula, ...]]:
    group, stall, context = _group_size(split, users), _stall(split, users), prompt_len + output_len // 2
    terms = pass_terms(split, gpu, Batch(group, context), kv_bytes)
    parts = {term.name: term.value for term in terms}
    pass_s = sum(parts.values())
    step = Formula("step", " + ".join(parts), parts, pass_s, "s")
    if stall > 1:
        step = Formula("step", f"uneven * ({step.expression})", {"uneven": stall, **parts}, stall * pass_s, "s")

    # A prompt rides along with a decode step, so it pays for no weights that the step reads anyway.
    loaded = pass_terms(split, gpu, Batch(group, context, prompts=1, prompt_len=prompt_len), kv_bytes)
    added = {term.name: term.value - parts[term.name] for term in loaded}
    added = {f"more_{name}": seconds for name, seconds in added.items() if seconds}
    prompt = Formula("prompt", " + ".join(added), added, sum(added.values()), "s")

    known = {"prompt": prompt.value, "overlap": stall * group / users}
    blocking = formula("blocking", "prompt * overlap", known, prompt.value * known["overlap"], "s")
    return Speed(users, output_len, step.value, prompt.value, blocking.value), (*terms, step, prompt, blocking)
