"""Read the planner's options into deployments: a model and a workload on each kind of hardware, at its price."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from waferscale.common.device_file import is_path
from waferscale.common.errors import InputError
from waferscale.common.flags import flag
from waferscale.common.format import excerpt
from waferscale.common.limits import MAX_DEVICES, MAX_WAFERS
from waferscale.common.names import choose, find, suggest
from waferscale.common.units import parse_count
from waferscale.models.spec import ModelSpec
from waferscale.options.lengths import LENGTHS, read_workload
from waferscale.options.networks import is_network
from waferscale.options.setup import ModelArgument, read_context, read_kv_dtype, read_model, resolve
from waferscale.options.table import Options, arguments, file_name, options_of
from waferscale.options.table import pricing as pricing_options
from waferscale.options.table.mapper import SCHEDULES
from waferscale.planner.deployment import GPU, WAFER, Deployment, Speculation
from waferscale.planner.draft_head import with_draft_head
from waferscale.planner.gpu import ENGINES, Gpu, Parallelism, gpu_names, is_gpu, load_gpu, override_gpu
from waferscale.planner.gpu.device import GPU_FORMAT
from waferscale.planner.on_gpus import OnGpus
from waferscale.planner.platform import Platform
from waferscale.planner.pricing import price_device, pricing_warnings
from waferscale.planner.speculation import Speculating, acceptance_for, tokens_per_round
from waferscale.wafer.hardware.file import WAFER_FORMAT, load_hardware, preset_names
from waferscale.wafer.hardware.spec import Hardware

if TYPE_CHECKING:
    from waferscale.mapper.problem import MappingProblem

DEGREES = ("tensor_parallel", "attention_dp", "expert_parallel")


def _plan_command(argument: ModelArgument, options: Mapping[str, Any]) -> tuple[str, ...]:
    return "waferscale", "plan", file_name(argument), *arguments(options)


def map_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Select the options that `map` takes too."""
    return {key: value for key, value in options.items() if key in options_of("map")}


def hardware_list(hw: Any) -> list[str]:
    """Read one or more names or files, as a list or with commas between them."""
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


def options_by_hardware(options: Mapping[str, Any], hardware: Sequence[str]) -> list[dict[str, Any]]:
    """Return the options that apply to each piece of hardware. One that applies to none of them is refused."""
    rows, kinds = options_of("plan"), [kind_of(hw) for hw in hardware]
    only_for = {key: rows[key].only_for for key in options if key in rows and rows[key].only_for}
    for key, kind in only_for.items():
        if kind not in kinds:
            raise InputError(f"{flag(key)} is only for {'wafers' if kind == WAFER else 'GPUs'}, and --hw names none.")
    priced = [row.name for row in pricing_options.ROWS if row.multiple and row.name in options]
    names = [load_device(hw).name for hw in hardware] if priced else hardware
    prices = {key: _by_name(options[key], key, names) for key in sorted(priced)}
    selected = [
        {key: value for key, value in options.items() if only_for.get(key, kind) == kind and key not in prices}
        | {key: values[name] for key, values in prices.items() if name in values}
        | {"hw": hw}
        for hw, kind, name in zip(hardware, kinds, names, strict=True)
    ]
    return list(map(_with_own_keys, selected, kinds)) if len(set(kinds)) > 1 and "hw_set" in options else selected


def _with_own_keys(options: dict[str, Any], kind: str) -> dict[str, Any]:
    """Leave out the keys of `--hw-set` that only the other kind of hardware has."""
    own, other = (GPU_FORMAT, WAFER_FORMAT) if kind == GPU else (WAFER_FORMAT, GPU_FORMAT)
    figures = Options("plan", {"hw_set": options.pop("hw_set")}).value("hw_set") or {}
    kept = {key: value for key, value in figures.items() if key in own.keys or key not in other.keys}
    return options | ({"hw_set": kept} if kept else {})


def _by_name(given: Any, key: str, names: Sequence[str]) -> dict[str, Any]:
    """Read a number, `h100=2.5`, a list of those or a mapping, as a value for each name that has one."""
    if isinstance(given, Mapping):
        given = [f"{name}={value}" for name, value in given.items()]
    values = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        name, _, value = str(each).rpartition("=")
        if not name and len(set(names)) > 1:
            raise InputError(f"{flag(key)}: say which hardware it is for, as in {flag(key)} {names[-1]}={value}.")
        values[choose(name, names, flag(key)) if name else names[0]] = value
    return values


def read_deployment(argument: ModelArgument, given: Mapping[str, Any]) -> Deployment:
    """Read the options for one piece of hardware, as `options_by_hardware` returns them."""
    options, kind = Options("plan", given), kind_of(given["hw"])
    gpu = override_gpu(load_gpu(options["hw"]), **options.value("hw_set") or {}) if kind == GPU else None
    platform, spec, problem, noticed = _platform(argument, options, gpu)
    device = problem.hardware if problem else gpu
    assert device
    amounts = {row.name: options.value(row.name) for row in pricing_options.ROWS if row.name in options}
    pricing, assumptions = price_device(device, options | amounts)
    speculation, warnings = None, [*noticed, *pricing_warnings(device, options)]
    if "draft_head" in options:
        if "draft" in options:
            raise InputError("Give a --draft MODEL or a --draft-head, not both.")
        speculation = _speculation("a draft head", options)
        platform = Speculating(platform, None, speculation.draft_len, speculation.acceptance)
    elif "draft" in options:
        plain = {key: value for key, value in options.items() if key not in ("set", *DEGREES)}
        draft, small, *_ = _platform(options["draft"], Options("plan", plain), gpu)
        speculation = _speculation(small.name, options)
        platform = Speculating(platform, draft, speculation.draft_len, speculation.acceptance)
        if small.vocab != spec.vocab:
            sizes = f"The draft has {small.vocab:,} tokens and the model {spec.vocab:,}"
            warnings.append(f"{sizes}: they must share a tokenizer.")
    elif stray := sorted(options.keys() & {"draft_len", "acceptance", "acceptance_length"}):
        raise InputError(f"{flag(stray[0])} only matters with --draft MODEL or --draft-head.")
    workload, devices = read_workload(spec, options), options.value("devices")
    return Deployment(
        argument=argument,
        options=given,
        spell=partial(_plan_command, argument),
        spec=spec,
        device=device,
        hardware=device.name,
        kind=kind,
        kv_dtype=read_kv_dtype(spec, options),
        workload=workload,
        devices=devices and parse_count(devices, "--devices", most=MAX_WAFERS if problem else MAX_DEVICES),
        platform=platform,
        speculation=speculation,
        pricing=pricing,
        assumptions=assumptions,
        warnings=tuple(dict.fromkeys([*read_context(spec, workload.context)[1], *warnings])),
        problem=problem,
    )


def _platform(
    argument: ModelArgument, options: Options, gpu: Gpu | None
) -> tuple[Platform, ModelSpec, "MappingProblem | None", tuple[str, ...]]:
    if gpu:
        spec = _as_served(read_model(argument, options).spec, options)
        fixed = Parallelism(**{key: options.value(key) for key in DEGREES})
        return OnGpus(spec, gpu, read_kv_dtype(spec, options), fixed, options.choice("engine", ENGINES)), spec, None, ()
    # These bring in NumPy, which an answer about GPUs does without.
    from waferscale.mapper.problem import OBJECTIVES
    from waferscale.planner.on_wafers import OnWafers

    if is_network(argument):
        raise InputError("The planner serves language models. For a network, give its .onnx file to `map` or `run`.")
    if callable(options.get("mapper")):
        raise InputError("A function as the mapper is for `map_model` and `run`: the planner makes its own mappings.")
    # The platform takes the lengths from each workload that it is asked about.
    shared = {
        key: value for key, value in map_options(options).items() if key not in (*LENGTHS, "context", "objective")
    }
    wafer = WAFER_FORMAT.override(load_hardware(options["hw"]), options.value("hw_set") or {})
    schedule = options.choice("schedule", SCHEDULES) or wafer.schedule
    activations = SCHEDULES[schedule].get("activation_dtype", options.value("activation_dtype"))
    setup = resolve(argument, {"schedule": schedule, "activation_dtype": activations} | shared)
    spec, objective = _as_served(setup.problem.spec, options), options.choice("objective", OBJECTIVES)
    problem = replace(setup.problem, spec=spec, objective=objective)
    return OnWafers(problem), spec, problem, setup.warnings


def _as_served(spec: ModelSpec, options: Options) -> ModelSpec:
    return with_draft_head(spec) if "draft_head" in options else spec


def _speculation(draft: str, options: Options) -> Speculation:
    length, acceptance, tokens = map(options.value, ("draft_len", "acceptance", "acceptance_length"))
    if (acceptance is None) == (tokens is None):
        raise InputError(
            "A draft needs one of --acceptance, the chance that a drafted token is kept, such as 0.7, and "
            "--acceptance-length, the mean tokens that a round yields."
        )
    if tokens is None:
        tokens = tokens_per_round(length, acceptance)
    elif tokens > length + 1:
        raise InputError(
            f"--acceptance-length {tokens:g} is over the {length + 1} that --draft-len {length} can yield."
        )
    else:
        acceptance = acceptance_for(length, tokens)
    return Speculation(draft, length, acceptance, tokens, (tokens - 1) / length)
