"""The options that `map` and `run` share, and the mapper's job that they describe."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, cast

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt
from waferscale.common.limits import MAX_BATCH, MAX_CONTEXT, MAX_LAYERS, MAX_SEED, MAX_WAFERS
from waferscale.common.names import choose, find, suggest
from waferscale.common.units import parse_count, parse_mesh
from waferscale.models.load import Model, load_model
from waferscale.models.quantization.formats import choose_format
from waferscale.models.spec import ModelSpec

if TYPE_CHECKING:
    from waferscale.api.saved import Saved
    from waferscale.mapper import problem as mapper
    from waferscale.mapper.problem import MappingProblem
    from waferscale.wafer.hardware.defects import Repair
    from waferscale.wafer.hardware.spec import Hardware

ModelArgument: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
"""A built-in name, a config.json, a checkpoint folder, a Hugging Face id, or a config itself."""
Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]

DEFAULT_CONTEXT = 2048
KV_DTYPES = ("fp32", "fp16", "bf16", "fp8")
ACTIVATION_DTYPES = ("fp32", "fp16", "bf16")
SCHEDULES: dict[str, dict[str, str]] = {
    "waferllm": {"reduce": "two-phase", "activation_dtype": "fp16", "prefill": "meshgemm"}
}
AUTO = "auto"


class MapOptions(TypedDict, total=False):
    """Each is the command's option of the same name, and takes a number or the same text. None means the default."""

    hw: str | os.PathLike[str] | None
    set: Overrides | None
    mesh: str | tuple[int, int] | None
    sram: str | int | None
    code_reserve: str | int | None
    clock: str | float | None
    dead_cores: str | float | None
    spare_rows: str | int | None
    wafers: str | int | None
    dtype: str | None
    kv_dtype: str | None
    activation_dtype: str | None
    context: str | int | None
    batch: str | int | None
    objective: str | None
    region: str | tuple[int, int] | None
    layers_per_stage: str | int | None
    microbatch: str | int | None
    mapper: str | None
    schedule: str | None
    reduce: str | None
    prefill: str | None
    seed: str | int | None
    mapping: str | os.PathLike[str] | None


@dataclass(frozen=True)
class Setup:
    """A model and options, read and checked."""

    argument: ModelArgument | None
    options: Mapping[str, Any]
    """As given, less those left at their default."""
    model: Model
    problem: MappingProblem
    flawless: Hardware
    """Before any dead cores."""
    repair: Repair | None
    saved: Saved | None
    warnings: tuple[str, ...]

    def changed(self, **options: Any) -> Setup:
        return resolve(self.argument, cast(MapOptions, {**self.options, **options}))

    def mapping(self) -> mapper.Mapping:
        """The saved one, or the mapper's. Raises `NoFit`."""
        from waferscale.mapper.driver import map_problem
        from waferscale.mapper.saved import read_stages

        return (
            read_stages(self.problem, self.saved.stages, self.saved.where) if self.saved else map_problem(self.problem)
        )


def resolve(argument: ModelArgument | None, options: MapOptions) -> Setup:
    from waferscale.api.saved import load
    from waferscale.mapper.problem import GEMM_ALGORITHMS, OBJECTIVES, STRATEGIES, MappingProblem
    from waferscale.wafer.ir.collectives import ALGORITHMS

    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None and value != ()}
    for key in given.keys() - MapOptions.__annotations__.keys():
        raise InputError(f"{key} is not an option. {suggest(key, MapOptions.__annotations__)}")
    saved = load(given["mapping"]) if "mapping" in given else None
    for key in ("objective", "region", "layers_per_stage", "microbatch", "mapper") if saved else ():
        if key in given:
            raise InputError(f"{flag(key)} steers the mapper, but --mapping has the stages already. Give one of them.")
    chosen = _scheduled({"wafers": AUTO, **saved.options} if saved else {}) | _scheduled(given)

    def left_open(key: str) -> bool:
        return key not in chosen or find(str(chosen[key]), [AUTO]) is not None

    def named(key: str, names: Sequence[str]) -> str | None:
        return None if left_open(key) else choose(chosen[key], names, flag(key))

    def counted(key: str, most: int) -> int | None:
        return None if left_open(key) else parse_count(chosen[key], flag(key), most=most)

    seed = parse_count(chosen.get("seed", 0), "--seed", least=0, most=MAX_SEED)
    flawless, repair = _hardware(chosen, saved, seed)
    hardware = repair.hardware if repair else flawless
    if argument is not None:
        model = read_model(argument, chosen.get("set"), chosen.get("dtype"))
    elif saved:
        model = read_model(saved.config, chosen.get("set"), chosen.get("dtype"))
        model = replace(model, spec=replace(model.spec, name=saved.name))
    else:
        raise InputError(
            "Name a MODEL, such as llama-3.1-8b, or give --mapping. `waferscale list` has the built-in ones."
        )
    context, warnings = read_context(model.spec, chosen.get("context"))
    region = None if left_open("region") else parse_mesh(chosen["region"], "--region")
    if region and (region[0] > hardware.width or region[1] > hardware.height):
        raise InputError(
            f"--region {region[0]}x{region[1]} is larger than the {hardware.width}x{hardware.height} mesh."
        )
    problem = MappingProblem(
        model.spec,
        hardware,
        context,
        batch=parse_count(chosen.get("batch", 1), "--batch", most=MAX_BATCH),
        wafers=counted("wafers", MAX_WAFERS) if "wafers" in chosen else 1,
        kv_dtype=read_kv_dtype(model.spec, chosen.get("kv_dtype")),
        activation_dtype=_dtype(chosen.get("activation_dtype", "fp32"), ACTIVATION_DTYPES, "--activation-dtype"),
        objective=named("objective", OBJECTIVES) or OBJECTIVES[0],
        region=region,
        layers_per_stage=counted("layers_per_stage", MAX_LAYERS),
        strategy=named("mapper", STRATEGIES) or STRATEGIES[0],
        seed=seed,
        reduce=named("reduce", ALGORITHMS),
        product=named("prefill", GEMM_ALGORITHMS),
        microbatch=counted("microbatch", MAX_BATCH) or 1,
    )
    return Setup(argument, given, model, problem, flawless, repair, saved, warnings)


def read_model(argument: ModelArgument, overrides: Overrides | None, dtype: str | None) -> Model:
    source = argument if isinstance(argument, str | Mapping) else os.fspath(argument)
    return load_model(source, overrides=[overrides] if isinstance(overrides, str) else overrides or (), dtype=dtype)


def read_context(spec: ModelSpec, context: str | int | None) -> tuple[int, tuple[str, ...]]:
    """The context, and a warning if it is past the model's own."""
    if context is None:
        return min(DEFAULT_CONTEXT, spec.max_context or DEFAULT_CONTEXT), ()
    tokens = parse_count(context, "--context", most=MAX_CONTEXT)
    if spec.max_context and tokens > spec.max_context:
        return tokens, (f"--context {tokens:,} is past the model's own maximum of {spec.max_context:,} tokens.",)
    return tokens, ()


def read_kv_dtype(spec: ModelSpec, kv_dtype: str | None) -> str:
    """By default the type of the norms' gains: fp32 beside fp32 weights, and otherwise 16 bits."""
    return spec.ops[0].vector_format.name if kv_dtype is None else _dtype(kv_dtype, KV_DTYPES, "--kv-dtype")


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def arguments(options: Mapping[str, Any]) -> list[str]:
    """Options as they would be typed."""
    typed = []
    for key, value in options.items():
        if key == "set" and isinstance(value, Mapping):
            value = [f"{name}={json.dumps(each)}" for name, each in value.items()]
        elif key in ("mesh", "region") and not isinstance(value, str):
            value = "x".join(map(str, value))
        for each in value if isinstance(value, list | tuple) else [value]:
            if each is not None and each is not False:
                typed += [flag(key)] if each is True else [flag(key), str(each)]
    return typed


def _dtype(name: str, names: Sequence[str], what: str) -> str:
    with suppress(InputError):
        name = choose_format(name).name  # Also knows torch's spellings.
    return choose(name, names, what)


def _scheduled(options: dict[str, Any]) -> dict[str, Any]:
    """With the choices that `--schedule` stands for, where they are not given."""
    return (SCHEDULES[choose(options["schedule"], SCHEDULES, "--schedule")] if "schedule" in options else {}) | options


def _hardware(chosen: Mapping[str, Any], saved: Saved | None, seed: int) -> tuple[Hardware, Repair | None]:
    from waferscale.planner.gpu import is_gpu
    from waferscale.wafer.hardware.defects import repair
    from waferscale.wafer.hardware.file import load_hardware, override

    if "hw" in chosen and is_gpu(chosen["hw"]):
        raise InputError(f"--hw {excerpt(os.fspath(chosen['hw']))} is a GPU, with no mesh. Use `plan`.")
    overrides = {key: chosen.get(key) for key in ("mesh", "sram", "code_reserve", "clock")}
    hardware = override(
        saved.hardware if saved and "hw" not in chosen else load_hardware(chosen.get("hw", "wse3")), **overrides
    )
    if "dead_cores" not in chosen:
        if "spare_rows" in chosen:
            raise InputError("--spare-rows only matters with --dead-cores.")
        return hardware, None
    return hardware, repair(hardware, chosen["dead_cores"], seed, chosen.get("spare_rows"))
