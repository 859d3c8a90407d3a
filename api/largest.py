"""`plan --largest`: the largest models that some devices hold, at each type of weight."""

from dataclasses import dataclass
from typing import Any, Unpack

from waferscale.api.deployments import Deployment, PlanOptions, hardware_list, read_deployment, read_options, share_out
from waferscale.api.options import flag
from waferscale.api.records import Progress, Viewable, quietly
from waferscale.common.bisection import largest
from waferscale.common.errors import InputError
from waferscale.models.catalog import builtin_names
from waferscale.models.quantization.formats import choose_format
from waferscale.models.sizes import params, weight_bytes
from waferscale.planner.gpu import load_gpu

_DTYPES = ("fp32", "bf16", "fp8", "int8", "mxfp4", "int4")
_NOT_ASKED = ("set", "draft", "usd_per_hour", "price", "power", "years", "usd_per_kwh", "utilisation")
_SMALLEST_MILLIONS, _LARGEST_MILLIONS = 10, 10**8
_PRECISION = 0.01
_CLEARLY_SMALLER = 0.6
"""A model that has fitted with this much more weight is not mapped again."""


@dataclass(frozen=True)
class Ceiling:
    dtype: str
    params: int | None
    """Of the largest dense model with Llama's proportions that was found to fit. None if dense-10m does not."""
    model: str | None
    """Its name, which every command takes."""
    builtins: tuple[str, ...]
    """Those that fit, largest first. Each is asked for no more than its own maximum context, unless one is given."""


@dataclass(frozen=True, kw_only=True)
class LargestModels(Viewable):
    _VIEW = "plan"

    hardware: str
    kind: str
    devices: int
    memory_bytes: int
    """Of all the devices, less their reserves."""
    users: int
    context: int
    ceilings: tuple[Ceiling, ...]


def largest_models(*, on_progress: Progress = quietly, **options: Unpack[PlanOptions]) -> LargestModels:
    """What fits `devices`, by default one, with cache for `batch` users: at `dtype`, or else at each type."""
    given = read_options(options)
    for key in (key for key in _NOT_ASKED if key in given):
        raise InputError(f"{flag(key)} has no bearing on --largest: leave it out.")
    hardware = hardware_list(given.get("hw", "wse3"))
    if len(hardware) > 1:
        raise InputError("--largest takes one --hw.")
    (given,) = share_out({"devices": 1, **given}, hardware)
    probe = read_deployment("dense-1b", given)
    if probe.devices is None:
        raise InputError("--largest needs a number of --devices.")
    if probe.setup:
        memory_bytes = probe.devices * probe.setup.problem.wafer_bytes
    else:
        gpu = load_gpu(hardware[0])
        memory_bytes = probe.devices * (gpu.memory_bytes - gpu.reserve_bytes)

    dtypes = [choose_format(given["dtype"]).name] if "dtype" in given else _DTYPES
    ceilings: list[Ceiling] = []
    held: dict[str, int] = {}
    for done, dtype in enumerate(dtypes):
        on_progress(f"Fitting models in {dtype}", done / len(dtypes))
        ceilings.append(_ceiling({**given, "dtype": dtype}, memory_bytes, held))
    return LargestModels(
        hardware=probe.hardware,
        kind=probe.kind,
        devices=probe.devices,
        memory_bytes=memory_bytes,
        users=probe.workload.users,
        context=probe.workload.context,
        ceilings=tuple(ceilings),
    )


def _ceiling(options: dict[str, Any], memory_bytes: int, held: dict[str, int]) -> Ceiling:
    """`held` gathers the most bytes of weights at which each built-in model has been found to fit."""

    def fits(deployment: Deployment) -> bool:
        assert deployment.devices
        try:
            return weight_bytes(deployment.spec) <= memory_bytes and deployment.platform.fits(
                deployment.workload, deployment.devices
            )
        except InputError:  # More GPUs than this model can be cut for.
            return False

    def dense(millions: int) -> Deployment:
        return read_deployment(f"dense-{millions}m" if millions < 1000 else f"dense-{millions / 1000:g}b", options)

    builtins = []
    for deployment in sorted(
        (read_deployment(name, options) for name in builtin_names()), key=lambda deployment: -params(deployment.spec)
    ):
        name, size = deployment.spec.name, weight_bytes(deployment.spec)
        if size <= _CLEARLY_SMALLER * held.get(name, 0) or fits(deployment):
            held[name] = max(size, held.get(name, 0))
            builtins.append(name)
    high = min(8 * memory_bytes // choose_format(options["dtype"]).bits // 10**6, _LARGEST_MILLIONS) + 1
    low = max(high * 5 // 6, _SMALLEST_MILLIONS)
    while not fits(dense(low)):
        if low == _SMALLEST_MILLIONS:
            return Ceiling(options["dtype"], None, None, tuple(builtins))
        high, low = low, max(low // 2, _SMALLEST_MILLIONS)
    spec = dense(largest(lambda millions: fits(dense(millions)), low, high, _PRECISION)).spec
    return Ceiling(options["dtype"], params(spec), spec.name, tuple(builtins))
