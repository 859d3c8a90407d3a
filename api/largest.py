"""`plan --largest`: the largest models that some devices hold, at each type of weight."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from waferscale.api.deployments import hardware_list, options_by_hardware, read_deployment
from waferscale.api.options import Options, pricing
from waferscale.api.records import Viewable
from waferscale.common.errors import InputError
from waferscale.common.flags import flag
from waferscale.common.progress import Progress, quietly
from waferscale.models.quantization.formats import choose_format
from waferscale.planner.gpu import load_gpu
from waferscale.planner.largest import Ceiling, find_ceiling

_DTYPES = ("fp32", "bf16", "fp8", "int8", "mxfp4", "int4")
_NOT_ASKED = ("set", "draft", "replicas", "min_speed", *(row.name for row in pricing.ROWS))


@dataclass(frozen=True, kw_only=True)
class LargestModels(Viewable):
    _VIEW = "plan"

    hardware: str
    kind: str
    devices: int
    memory_bytes: int
    """This is the memory of all the devices, less their reserves."""
    users: int
    context: int
    ceilings: tuple[Ceiling, ...]


def largest_models(*, on_progress: Progress = quietly, **options: Any) -> LargestModels:
    """Find what fits `devices`, by default one, with KV cache for `batch` users: at `dtype`, or else at each type."""
    given: dict[str, Any] = Options("plan", options)
    for key in (key for key in _NOT_ASKED if key in given):
        raise InputError(f"{flag(key)} has no bearing on --largest: leave it out.")
    hardware = hardware_list(given.get("hw", "wse3"))
    if len(hardware) > 1:
        raise InputError("--largest takes one --hw.")
    (given,) = options_by_hardware({"devices": 1, **given}, hardware)
    probe = read_deployment("dense-1b", given)
    if probe.devices is None:
        raise InputError("--largest needs a number of --devices.")
    if probe.problem:
        memory_bytes = probe.devices * probe.problem.wafer_bytes
    else:
        gpu = load_gpu(hardware[0])
        memory_bytes = probe.devices * (gpu.memory_bytes - gpu.reserve_bytes)

    dtypes = [choose_format(given["dtype"]).name] if "dtype" in given else _DTYPES
    ceilings: list[Ceiling] = []
    held: dict[str, int] = {}
    for done, dtype in enumerate(dtypes):
        on_progress(f"Fitting models in {dtype}", done / len(dtypes))
        ceilings.append(
            find_ceiling(partial(read_deployment, given={**given, "dtype": dtype}), dtype, memory_bytes, held)
        )
    return LargestModels(
        hardware=probe.hardware,
        kind=probe.kind,
        devices=probe.devices,
        memory_bytes=memory_bytes,
        users=probe.workload.users,
        context=probe.workload.context,
        ceilings=tuple(ceilings),
    )
