"""The options that steer the mapper and choose its collectives."""

from functools import partial

from waferscale.api.options.option import MAPPING, PLANNING, Option, count, or_auto
from waferscale.common.limits import MAX_BATCH, MAX_LAYERS, MAX_SEED
from waferscale.common.units import parse_mesh

SCHEDULES = {"waferllm": {"reduce": "two-phase", "activation_dtype": "fp16", "prefill": "meshgemm"}}

_mapper = partial(Option, commands=(*MAPPING, *PLANNING), only_for="wafer", saved=True)
_layout = partial(_mapper, steers=True, constrains=True)
_objective = partial(_mapper, "objective", "NAME", steers=True)

ROWS = (
    _objective(
        "latency, cores, throughput or request. Default: latency; with a request's lengths, request.", commands=MAPPING
    ),
    _objective("request, latency, cores or throughput.", default="request", commands=PLANNING),
    _layout("region", "WxH", "Give each stage that holds layers this rectangle.", or_auto(parse_mesh)),
    _layout("layers_per_stage", "N", "Put this many whole layers in each stage.", or_auto(count(most=MAX_LAYERS))),
    _layout("mapper", "NAME", "optimiser, or a baseline: first-fit or random.", default="optimiser"),
    _layout("microbatch", "N", "Keep SRAM for the buffers of N tokens a pass.", or_auto(count(most=MAX_BATCH)), 1),
    _mapper("reduce", "NAME", "Force chain, tree, two-phase or star on every reduction."),
    _mapper("prefill", "NAME", "Force prefill's GEMM: meshgemm, cannon, summa or broadcast.", constrains=True),
    _mapper("schedule", "NAME", "waferllm: two-phase allreduce, 16-bit sums and MeshGEMM."),
    _mapper("seed", "N", "Seed of all that is random.", count(least=0, most=MAX_SEED), 0),
    Option("mapping", "FILE", "Use a saved mapping, with its model and options unless given.", commands=MAPPING),
)
