"""The planner's options, and what they describe: a workload, and a model on each kind of hardware at its price."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from waferscale.api.options import (
    AUTO,
    MapOptions,
    ModelArgument,
    Setup,
    arguments,
    flag,
    read_context,
    read_kv_dtype,
    read_model,
    resolve,
)
from waferscale.api.pricing import PRICE_OPTIONS, Assumption, Prices, check_names, read_pricing
from waferscale.common.device_file import is_path
from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.common.limits import MAX_BATCH, MAX_CONTEXT, MAX_DEVICES, MAX_WAFERS
from waferscale.common.names import find, suggest
from waferscale.common.units import parse_count, parse_number
from waferscale.models.spec import ModelSpec
from waferscale.planner.cost import Pricing
from waferscale.planner.gpu import Gpu, gpu_names, is_gpu, load_gpu
from waferscale.planner.on_gpus import OnGpus
from waferscale.planner.service import Platform, Workload
from waferscale.planner.speculation import Speculating
from waferscale.wafer.hardware.file import load_hardware, preset_names
from waferscale.wafer.hardware.spec import Hardware

WAFER, GPU = "wafer", "gpu"
_DEFAULT_LEN = 1024
_DRAFT_LEN, _MOST_DRAFT_LEN = 4, 64


class PlanOptions(MapOptions, total=False):
    """Those of `map` and these. `hw` may name a GPU, `batch` counts users, and `wafers` is `devices`."""

    devices: str | int | None
    prompt_len: str | int | None
    output_len: str | int | None
    tensor_parallel: str | int | None
    draft: ModelArgument | None
    draft_len: str | int | None
    acceptance: str | float | None
    usd_per_hour: Prices | None
    price: Prices | None
    power: Prices | None
    years: str | float | None
    usd_per_kwh: str | float | None
    utilisation: str | float | None


_FOR_BOTH = ("hw", "set", "dtype", "kv_dtype", "context", "batch", "wafers")
ONLY_FOR = {WAFER: tuple(key for key in MapOptions.__annotations__ if key not in _FOR_BOTH), GPU: ("tensor_parallel",)}


@dataclass(frozen=True)
class Speculation:
    draft: str
    draft_len: int
    acceptance: float


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A model on one kind of hardware, read and checked."""

    argument: ModelArgument
    options: Mapping[str, Any]
    """As given, less those that are for other hardware."""
    spec: ModelSpec
    hardware: str
    kind: str
    kv_dtype: str
    workload: Workload
    devices: int | None
    platform: Platform
    speculation: Speculation | None
    pricing: Pricing
    assumptions: tuple[Assumption, ...]
    warnings: tuple[str, ...]
    setup: Setup | None
    """The mapper's view, on a wafer."""

    def command(self, name: str, **changes: Any) -> tuple[str, ...]:
        options = {**self.options, **changes}
        if "draft" in options:
            options["draft"] = model_word(options["draft"])
        return "waferscale", name, model_word(self.argument), *arguments(options)


def model_word(model: ModelArgument) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "config.json"


def read_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given, with `wafers` as `devices`."""
    given = {key: value for key, value in options.items() if value is not None and value != ()}
    for key in given.keys() - PlanOptions.__annotations__.keys():
        raise InputError(f"{key} is not an option. {suggest(key, PlanOptions.__annotations__)}")
    if "mapping" in given:
        raise InputError("The planner chooses its own mappings: a saved one is for `map` and `run`.")
    if "wafers" in given and "devices" in given:
        raise InputError("wafers is another spelling of devices: give one of them.")
    return {"devices" if key == "wafers" else key: value for key, value in given.items()}


def hardware_list(hw: Any) -> list[str]:
    """One or more names or files, as a list or with commas between them."""
    names: list[str] = []
    for each in map(os.fspath, hw if isinstance(hw, list | tuple) else [hw]):
        names += [each] if os.path.isfile(os.path.expanduser(each)) else [part.strip() for part in each.split(",")]
    return list(dict.fromkeys(names))


def kind_of(hw: str) -> str:
    hw = os.fspath(hw)
    if is_gpu(hw):
        return GPU
    if find(hw, preset_names()) or is_path(hw):
        return WAFER
    raise InputError(f"--hw: {excerpt(hw)} is neither a preset nor a file. {suggest(hw, preset_names() + gpu_names())}")


def load_device(hw: str) -> Hardware | Gpu:
    return load_gpu(hw) if kind_of(hw) == GPU else load_hardware(hw)


def share_out(options: Mapping[str, Any], hardware: Sequence[str]) -> list[dict[str, Any]]:
    """The options for each piece of hardware. One that is for none of them is refused."""
    kinds = [kind_of(hw) for hw in hardware]
    for kind, keys in ONLY_FOR.items():
        for key in (key for key in keys if key in options and kind not in kinds):
            raise InputError(f"{flag(key)} is only for {'wafers' if kind == WAFER else 'GPUs'}, and --hw names none.")
    priced = options.keys() & PRICE_OPTIONS
    names = [load_device(hw).name for hw in hardware] if priced else hardware
    prices = {key: check_names(options[key], key, names) for key in sorted(priced)}
    shared = []
    for hw, kind, name in zip(hardware, kinds, names, strict=True):
        others = (*ONLY_FOR[WAFER if kind == GPU else GPU], *PRICE_OPTIONS)
        own = {key: values[name] for key, values in prices.items() if name in values}
        shared.append({key: value for key, value in options.items() if key not in others} | own | {"hw": hw})
    return shared


def read_deployment(argument: ModelArgument, options: Mapping[str, Any]) -> Deployment:
    """`options` are one of those from `share_out`."""
    kind = kind_of(options["hw"])
    gpu = load_gpu(options["hw"]) if kind == GPU else None
    platform, spec, setup = _platform(argument, options, gpu)
    device = setup.problem.hardware if setup else gpu
    assert device
    pricing, assumptions = read_pricing(device, options)
    speculation, warnings = None, []
    if "draft" in options:
        plain = {key: value for key, value in options.items() if key not in ("set", "tensor_parallel")}
        draft, small, _ = _platform(options["draft"], plain, gpu)
        speculation = _speculation(small, options)
        platform = Speculating(platform, draft, speculation.draft_len, speculation.acceptance)
        mismatch = f"The draft has {small.vocab:,} tokens and the model {spec.vocab:,}: they must share a tokenizer."
        warnings = [mismatch] * (small.vocab != spec.vocab)
    elif stray := sorted(options.keys() & {"draft_len", "acceptance"}):
        raise InputError(f"{flag(stray[0])} only matters with --draft MODEL.")
    workload = _workload(spec, options)
    return Deployment(
        argument=argument,
        options=options,
        spec=spec,
        hardware=device.name,
        kind=kind,
        kv_dtype=read_kv_dtype(spec, options.get("kv_dtype")),
        workload=workload,
        devices=_count(options, "devices", MAX_WAFERS if kind == WAFER else MAX_DEVICES),
        platform=platform,
        speculation=speculation,
        pricing=pricing,
        assumptions=assumptions,
        warnings=(*read_context(spec, workload.context)[1], *warnings),
        setup=setup,
    )


def _platform(
    argument: ModelArgument, options: Mapping[str, Any], gpu: Gpu | None
) -> tuple[Platform, ModelSpec, Setup | None]:
    if gpu:
        spec = read_model(argument, options.get("set"), options.get("dtype")).spec
        tensor = _count(options, "tensor_parallel", MAX_DEVICES)
        return OnGpus(spec, gpu, read_kv_dtype(spec, options.get("kv_dtype")), tensor), spec, None
    # These bring in NumPy, which an answer about GPUs does without.
    from waferscale.api.summaries import CAUSES
    from waferscale.planner.on_wafers import OnWafers

    setup = resolve(argument, cast(MapOptions, {key: options.get(key) for key in MapOptions.__annotations__}))
    objective = None if find(str(options.get("objective", AUTO)), [AUTO]) else setup.problem.objective
    return OnWafers(setup.problem, objective, CAUSES), setup.problem.spec, setup


def _count(options: Mapping[str, Any], key: str, most: int) -> int | None:
    return None if find(str(options.get(key, AUTO)), [AUTO]) else parse_count(options[key], flag(key), most=most)


def _workload(spec: ModelSpec, options: Mapping[str, Any]) -> Workload:
    """Of the context, the prompt and the output, those left out make up the others."""
    users = parse_count(options.get("batch", 1), "--batch", most=MAX_BATCH)
    context, prompt, output = (_count(options, key, MAX_CONTEXT) for key in ("context", "prompt_len", "output_len"))
    if context is None:
        usual = max(1, min(_DEFAULT_LEN, read_context(spec, None)[0] // 2))
        prompt, output = prompt or usual, output or usual
        return Workload(users, prompt, output, parse_count(prompt + output, "prompt and output", most=MAX_CONTEXT))
    output = output or max(1, context - prompt if prompt else min(_DEFAULT_LEN, context // 2))
    prompt = prompt or max(1, context - output)
    if prompt + output > context:
        raise InputError(
            f"--context {context:,} cannot hold a prompt of {prompt:,} and an output of {output:,} tokens. "
            "Raise it, or lower --prompt-len or --output-len."
        )
    return Workload(users, prompt, output, context)


def _speculation(draft: ModelSpec, options: Mapping[str, Any]) -> Speculation:
    if "acceptance" not in options:
        raise InputError("--draft needs --acceptance, the chance that a drafted token is kept, such as 0.7.")
    length = parse_count(options.get("draft_len", _DRAFT_LEN), "--draft-len", most=_MOST_DRAFT_LEN)
    return Speculation(draft.name, length, parse_number(options["acceptance"], "--acceptance", most=1))
