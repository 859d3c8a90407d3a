"""A GPU's figures, and the keys of its TOML file. Presets are such files."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from waferscale.common.device_file import MARKS, DeviceFormat, DeviceSpec, Keys, as_assumed, optional
from waferscale.common.errors import InputError
from waferscale.common.files import PathLike, read_toml
from waferscale.common.format import excerpt, format_bytes
from waferscale.common.names import find
from waferscale.common.units import Typed, parse_bandwidth, parse_bytes, parse_count, parse_number, parse_seconds

PRESETS = Path(__file__).parent / "presets"
_DEFAULTS_FROM = PRESETS / "h100.toml"
# A bare number outside these bounds was meant in other units: GB for memory, milliseconds for an overhead.
_LEAST_MEMORY_BYTES = 2**20
_MOST_OVERHEAD_S = 0.5


@dataclass(frozen=True, kw_only=True)
class Gpu(DeviceSpec):
    memory_bytes: int
    reserve_bytes: int
    """The memory held by the runtime, its communication buffers and activations."""
    memory_bytes_per_s: float
    tflops_16: float
    """All the rates are for dense matmuls. A GPU with no rate for a type computes it in 16 bits."""
    tflops_fp8: float | None = None
    tflops_fp4: float | None = None

    node_devices: int
    link_bytes_per_s: float
    """The one-way bandwidth from one GPU to the others of its node."""
    network_bytes_per_s: float
    """The one-way bandwidth from one GPU to other nodes."""
    network_latency_s: float

    memory_efficiency: float
    compute_efficiency: float
    link_efficiency: float
    step_overhead_s: float
    sequence_overhead_s: float
    operator_overhead_s: float
    allreduce_latency_s: float
    """This latency is paid for each doubling of the GPUs that take part."""

    power_w: float | None = None
    """The power of one GPU and its share of the server."""
    usd_per_hour: float | None = None


def _overhead(value: Typed, what: str) -> float:
    seconds = parse_seconds(value, what)
    if seconds > _MOST_OVERHEAD_S:
        raise InputError(f"{what}: {excerpt(value)} is over {_MOST_OVERHEAD_S} s. Give its unit, as in 15 us.")
    return seconds


_fraction = partial(parse_number, least=0.001, most=1)
_tflops = partial(parse_number, least=0.001, most=10**6)

_KEYS: Keys = {
    "memory": (partial(parse_bytes, least=_LEAST_MEMORY_BYTES), "memory_bytes"),
    "reserve": (parse_bytes, "reserve_bytes"),
    "memory_bandwidth": (parse_bandwidth, "memory_bytes_per_s"),
    "tflops_16": (_tflops,),
    "tflops_fp8": (optional(_tflops),),
    "tflops_fp4": (optional(_tflops),),
    "node_devices": (partial(parse_count, most=1024),),
    "link_bandwidth": (parse_bandwidth, "link_bytes_per_s"),
    "network_bandwidth": (parse_bandwidth, "network_bytes_per_s"),
    "network_latency": (_overhead, "network_latency_s"),
    "memory_efficiency": (_fraction,),
    "compute_efficiency": (_fraction,),
    "link_efficiency": (_fraction,),
    "step_overhead": (_overhead, "step_overhead_s"),
    "sequence_overhead": (_overhead, "sequence_overhead_s"),
    "operator_overhead": (_overhead, "operator_overhead_s"),
    "allreduce_latency": (_overhead, "allreduce_latency_s"),
    "power_w": (optional(parse_number),),
    "usd_per_hour": (optional(parse_number),),
}


class GpuFormat(DeviceFormat[Gpu]):
    version = 1
    noun = "GPU"
    kind = "gpu"
    presets = PRESETS
    keys = _KEYS
    required = ("memory", "memory_bandwidth", "tflops_16", "link_bandwidth")

    def defaults(self, values: Mapping[str, Any], path: Path) -> Gpu:
        """A file takes the H100's efficiencies and overheads as assumptions, but not its rates, power or price."""
        if path == _DEFAULTS_FROM:
            return Gpu(**values)
        h100 = as_assumed(self.load(_DEFAULTS_FROM), MARKS)
        return replace(h100, tflops_fp8=None, tflops_fp4=None, power_w=None, usd_per_hour=None)

    def check(self, device: Gpu, where: str, label: Callable[[str], str]) -> None:
        if device.reserve_bytes >= device.memory_bytes:
            raise InputError(
                f"{where}: the reserve ({format_bytes(device.reserve_bytes)}) leaves nothing of the memory "
                f"({format_bytes(device.memory_bytes)}). Lower {label('reserve')} or raise {label('memory')}."
            )


GPU_FORMAT = GpuFormat()
gpu_names = GPU_FORMAT.preset_names
load_gpu = GPU_FORMAT.load


def is_gpu(name_or_path: PathLike) -> bool:
    """Tell whether this names a GPU preset, or a file that says `kind = "gpu"`."""
    text = os.fspath(name_or_path)
    if find(text, gpu_names()):
        return True
    return os.path.isfile(os.path.expanduser(text)) and GPU_FORMAT.is_kind(read_toml(text))


def override_gpu(gpu: Gpu, **figures: Typed | None) -> Gpu:
    """Apply figures that a user typed, named as in a file: `usd_per_hour=2, reserve="8GiB"`. None keeps one."""
    return GPU_FORMAT.override(gpu, figures)
