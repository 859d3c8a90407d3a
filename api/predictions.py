"""The wafer model's figure for each published run that `validate` shows."""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from waferscale.api.mapping import map_model
from waferscale.api.planning import plan
from waferscale.common.files import PathLike
from waferscale.mapper.capacity import largest_batch
from waferscale.mapper.driver import map_problem
from waferscale.mapper.schedule import decode_phase
from waferscale.models.ops import WeightFormat
from waferscale.options.deployments import read_deployment
from waferscale.options.setup import resolve
from waferscale.planner import published
from waferscale.results.plans import Plan

_OUTPUT_LEN = 128
_FILLS = (0.5, 0.625, 0.75)
"""Peak decode is the best with these parts of the most users that fit. More leave little SRAM for a microbatch."""
_BFP4, _BFP8 = (WeightFormat(f"bfp{bits}", bits, scale_bits=8, group=16) for bits in (4, 8))
"""In Tenstorrent's block floating point, 16 weights share an exponent."""


def layer_cycles(run: published.LayerRun, phase: str, side: int, context: int, hw: PathLike = "wse2") -> float:
    """Time WaferLLM's layer with the ordinary mapper and cycle model, given only the paper's region and schedule."""
    options: dict[str, Any] = {"dtype": "fp16", "layers_per_stage": 1, "wafers": "auto", "schedule": "waferllm"}
    return map_model(
        run.config, hw=hw, context=context, phase=phase, region=(side, side), **options
    ).timing.cycles_per_layer


def request_tokens_per_s(run: published.RequestRun) -> float:
    """Scale one layer's prefill, and its decode at the mean context, to a whole request as the paper does."""
    prefill = layer_cycles(run.layer, "prefill", run.prefill_side, run.prompt_len)
    decode = layer_cycles(run.layer, "decode", run.decode_side, run.prompt_len + run.output_len // 2)
    return run.output_len * published.WAFERLLM_CLOCK_HZ / (run.layer.layers * (prefill + run.output_len * decode))


def prompt_ms(run: published.PromptRun, hw: PathLike = "wse3", **options: Any) -> tuple[float, int]:
    """Give the TTFT of a default plan, and its wafers."""
    options |= {"hw": hw, "prompt_len": run.prompt_len, "output_len": published.PROMPT_OUTPUT_LEN}
    deployment = read_deployment(run.model, options)
    estimate = deployment.platform.serve(deployment.workload, run.wafers)
    return 1000 * estimate.speed.first_token_s, estimate.devices


def peak_decode_over_one_user(run: published.MeshRtRun, hw: PathLike = "wse3") -> float:
    mapped, context = partial(map_model, run.model, hw=hw, wafers=run.wafers), published.MESHRT_CONTEXT
    alone = mapped(context=context)
    most = largest_batch(alone._mapping.problem)
    crowds = (mapped(batch=max(int(fill * most), 1), prompt_len=1, output_len=context - 1) for fill in _FILLS)
    return max(crowd.timing.total_tokens_per_s for crowd in crowds) / alone.timing.tokens_per_s


def tenstorrent_tokens_per_s(run: published.TenstorrentRun) -> float:
    """Map the model in the vendor's types, which no option names: 4 bits for an MLP's up and gate, and else 8."""
    options = {"hw": run.hardware, "hw_set": list(run.figures), "kv_dtype": "fp8", "activation_dtype": "bf16"}
    model, changes = run.builtin
    problem = resolve(model, options | {"set": changes, "batch": run.users, "context": run.prompt_len + 1}).problem
    narrow = (("up", _BFP4), ("gate", _BFP4))
    ops = tuple(replace(op, matrix_format=_BFP8, formats=narrow * (op.kind == "mlp")) for op in problem.spec.ops)
    mapping = map_problem(replace(problem, spec=replace(problem.spec, ops=ops)))
    return problem.hardware.clock_hz / decode_phase(mapping, problem.context, run.users).tpot_cycles


class MeshRtFigures(NamedTuple):
    token_us: float
    decode_over_h200: float
    prefill_over_h200: float
    peak_prefill_in_h200s: float
    peak_decode_over_one_user: float


def meshrt_decode(run: published.MeshRtRun) -> tuple[float, float]:
    """Give one user's TPOT in microseconds, and their speed over an H200's."""
    speed = map_model(run.model, wafers=run.wafers, context=published.MESHRT_CONTEXT).timing.tokens_per_s
    return 1e6 / speed, speed / _on_h200(run).tokens_per_s


@cache
def meshrt_figures(run: published.MeshRtRun) -> MeshRtFigures:
    """Give each figure the mapping that is best for it, and take the H200 from our own GPU model."""
    context = published.MESHRT_CONTEXT
    prompt = map_model(run.model, wafers=run.wafers, prompt_len=context, output_len=_OUTPUT_LEN, phase="prefill").timing
    gpu_prefill = context / _on_h200(run).first_token_s
    prefill = prompt.tokens_per_s / gpu_prefill, prompt.pipeline_tokens_per_s / run.wafers / gpu_prefill
    return MeshRtFigures(*meshrt_decode(run), *prefill, peak_decode_over_one_user(run))


def _on_h200(run: published.MeshRtRun) -> Plan:
    lengths: dict[str, Any] = {"prompt_len": published.MESHRT_CONTEXT, "output_len": _OUTPUT_LEN}
    return plan(run.model, hw="h200", devices=1, engine="sglang", **lengths)


def sold_tokens_per_s(run: published.SoldSpeed) -> float:
    """Give one user's speed on the mapper's best mapping, without speculation."""
    return map_model(run.model, dtype=run.dtype, wafers=run.wafers, context=run.context).timing.tokens_per_s
