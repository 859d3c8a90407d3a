"""The search for the largest model that some devices hold, or that reaches a speed on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import count

from waferscale.common.bisection import largest
from waferscale.common.errors import InputError
from waferscale.common.limits import MAX_CONTEXT
from waferscale.models.catalog import builtin_names
from waferscale.models.quantization.formats import choose_format
from waferscale.models.sizes import active_params, params, weight_bytes
from waferscale.models.synthetic import synthetic_config, synthetic_name
from waferscale.planner.deployment import Deployment
from waferscale.planner.platform import ServingEstimate
from waferscale.planner.survey import sizes

MOE_SPARSITY = 20
"""A token uses one in this many of a synthetic MoE's parameters. DeepSeek-V3 has 18 and gpt-oss-120b 20."""
_SMALLEST_MILLIONS, _LARGEST_MILLIONS = 10, 10**8
_PRECISION, _SPEED_PRECISION = 0.01, 0.05
_DESCENT, _SHORT_STEPS = 1.5, 12
_UNBOUNDED_MILLIONS = 100_000
"""On any number of devices, the search starts from this many active parameters, or above if they are fast enough."""
_CLEARLY_SMALLER = 0.6
"""A model that has fitted with this much more weight is not mapped again."""


@dataclass(frozen=True)
class FastModel:
    """The largest synthetic model of one kind that was found to reach a speed, within 5%."""

    model: str
    params: int
    active_params: int
    devices: int
    tokens_per_s: float
    limit: str
    """The next larger model that was tried failed on `speed` or on `memory`."""
    command: tuple[str, ...]


@dataclass(frozen=True)
class Ceiling:
    dtype: str
    params: int | None
    """The largest dense model with Llama's proportions that fits has this many, or None if dense-10m does not."""
    model: str | None
    """Every command takes this name for that model."""
    builtins: tuple[str, ...]
    """These built-ins fit, largest first. Unless a context is given, each is asked for at most its own maximum."""
    dense: FastModel | None = None
    moe: FastModel | None = None
    """These two answer a question about speed, to which the fields above are then held as well."""


def find_ceiling(deploy: Callable[[str], Deployment], dtype: str, memory_bytes: int, held: dict[str, int]) -> Ceiling:
    """Bisect on the size of a dense model. `held` gathers the most weight bytes at which each built-in has fitted."""

    def fits(deployment: Deployment) -> bool:
        assert deployment.devices
        try:
            return weight_bytes(deployment.spec) <= memory_bytes and deployment.platform.fits(
                deployment.workload, deployment.devices
            )
        except InputError:  # More GPUs than this model can be cut for.
            return False

    def dense(millions: int) -> Deployment:
        return deploy(synthetic_name(millions))

    builtins = []
    for deployment in _builtins(deploy):
        name, size = deployment.spec.name, weight_bytes(deployment.spec)
        if size <= _CLEARLY_SMALLER * held.get(name, 0) or fits(deployment):
            held[name] = max(size, held.get(name, 0))
            builtins.append(name)
    high = _most_millions(memory_bytes, dtype) + 1
    low = max(high * 5 // 6, _SMALLEST_MILLIONS)
    while not fits(dense(low)):
        if low == _SMALLEST_MILLIONS:
            return Ceiling(dtype, None, None, tuple(builtins))
        high, low = low, max(low // 2, _SMALLEST_MILLIONS)
    spec = dense(largest(lambda millions: fits(dense(millions)), low, high, _PRECISION)).spec
    return Ceiling(dtype, params(spec), spec.name, tuple(builtins))


def find_fast_ceiling(
    deploy: Callable[[str], Deployment],
    command: Callable[[Deployment, ServingEstimate], tuple[str, ...]],
    dtype: str,
    memory_bytes: int | None,
    tokens_per_s: float,
) -> Ceiling:
    """Find the largest dense model and MoE at a speed, and the built-ins of that context which reach it.

    A `memory_bytes` of None stands for any number of devices. A model is then judged on the most that are worth trying.
    """
    deploy = cache(deploy)

    @cache
    def counts(name: str) -> list[int]:
        deployment = deploy(name)
        if memory_bytes and weight_bytes(deployment.spec) > memory_bytes:
            return []
        try:
            return list(sizes(deployment.platform, deployment.workload, deployment.devices))
        except InputError:  # More GPUs than this model can be cut for.
            return []

    @cache
    def fast_on(name: str, devices: int) -> ServingEstimate | None:
        platform, workload = deploy(name).platform, deploy(name).workload
        estimate = platform.serve(workload, devices) if platform.fits(workload, devices) else None
        return estimate if estimate and estimate.speed.tokens_per_s >= tokens_per_s else None

    def fast(name: str) -> bool:
        return any(fast_on(name, devices) for devices in counts(name)[-1:])

    def search(sparsity: int) -> FastModel | None:
        most = _most_millions(memory_bytes, dtype) if memory_bytes else _UNBOUNDED_MILLIONS * sparsity
        while not memory_bytes and 2 * most <= _LARGEST_MILLIONS and fast(synthetic_name(most, sparsity)):
            most *= 2
        edge = _edge(
            lambda millions: fast(synthetic_name(millions, sparsity)),
            partial(_next_wider, sparsity=sparsity),
            _SMALLEST_MILLIONS * sparsity,
            most,
        )
        if not edge:
            return None
        name, larger = (synthetic_name(millions, sparsity) for millions in edge)
        estimate = next(filter(None, (fast_on(name, devices) for devices in counts(name))))
        return FastModel(
            name,
            params(deploy(name).spec),
            active_params(deploy(name).spec),
            estimate.devices,
            estimate.speed.tokens_per_s,
            "speed" if counts(larger) else "memory",
            command(deploy(name), estimate),
        )

    dense, moe = search(1), search(MOE_SPARSITY)
    builtins = tuple(
        each.spec.name
        for each in _builtins(deploy)
        if each.workload.context <= (each.spec.max_context or MAX_CONTEXT) and fast(each.spec.name)
    )
    return Ceiling(dtype, dense.params if dense else None, dense.model if dense else None, builtins, dense, moe)


def _builtins(deploy: Callable[[str], Deployment]) -> list[Deployment]:
    return sorted(map(deploy, builtin_names()), key=lambda deployment: -params(deployment.spec))


def _most_millions(memory_bytes: int, dtype: str) -> int:
    return min(8 * memory_bytes // choose_format(dtype).bits // 10**6, _LARGEST_MILLIONS)


def _edge(
    holds: Callable[[int], bool], next_wider: Callable[[int], int], least: int, most: int
) -> tuple[int, int] | None:
    """Find a size, in millions, that holds, and a slightly larger one that does not.

    A smaller model has fewer KV heads to spread its attention over, and can be slower than a larger one. So the
    search comes down from above in short steps, and only then bisects. A wider model has fewer layers and can be
    faster too, so the first one of the next width is tried before an answer is taken.
    """
    high = most
    for step in count(1):
        low = max(_rounded(high / _DESCENT ** (1 if step <= _SHORT_STEPS else 4)), least)
        if holds(low):
            break
        if low == least:
            return None
        high = low
    while True:
        while high > low * (1 + _SPEED_PRECISION) + 1:
            middle = _rounded(math.sqrt(low * high))
            low, high = (middle, high) if holds(middle) else (low, middle)
        wider = next_wider(low)
        if wider >= most or not holds(wider):
            return low, high
        low, high = wider, min(next_wider(wider), most)
        while high < most and holds(high):
            low, high = high, min(next_wider(high), most)


def _next_wider(millions: int, sparsity: int) -> int:
    """Find the first larger size with a larger hidden size, which is where the synthetic models get shallower again."""

    def hidden(size: int) -> int:
        config = synthetic_config(synthetic_name(size, sparsity))
        assert config
        return int(config["hidden_size"])

    width = hidden(millions)
    while millions < _LARGEST_MILLIONS and hidden(millions) <= width:
        millions = min(_rounded(millions * (1 + _PRECISION) + 1), _LARGEST_MILLIONS)
    return millions


def _rounded(millions: float) -> int:
    return int(float(f"{millions:.3g}"))
