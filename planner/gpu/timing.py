"""The time of one forward pass. Kernels run one after another, so the terms add and nothing overlaps."""

import math
from dataclasses import dataclass

from waferscale.models.ops import Embed, LMHead, Norm, Op
from waferscale.planner.explain import Formula
from waferscale.planner.gpu.device import Gpu
from waferscale.planner.gpu.memory import state_bytes
from waferscale.planner.gpu.split import Split

_ACTIVATION_BYTES = 2


@dataclass(frozen=True)
class Batch:
    """What one pass carries. Counts are means, so they need not be whole."""

    sequences: float = 0
    """Being decoded, each with `context` tokens cached and `new_tokens` to score."""
    context: int = 0
    new_tokens: int = 1
    prompts: float = 0
    prompt_len: int = 0

    @property
    def tokens(self) -> float:
        return self.sequences * self.new_tokens + self.prompts * self.prompt_len

    @property
    def sampled(self) -> float:
        """Tokens whose logits are needed: of a prompt, only the last."""
        return self.sequences * self.new_tokens + self.prompts


def pass_seconds(split: Split, gpu: Gpu, batch: Batch, kv_bytes: int) -> float:
    return sum(term.value for term in pass_terms(split, gpu, batch, kv_bytes))


def pass_terms(split: Split, gpu: Gpu, batch: Batch, kv_bytes: int) -> tuple[Formula, ...]:
    """Bytes and flops are those of one GPU in each stage, summed over the stages."""
    weight_bytes = sum(n * op.weights_read(batch.tokens) * op.weight_bytes for op, n in split.shards)
    cache_bytes = sum(n * _cache_moved(op, batch, kv_bytes) for op, n in split.shards)
    operators = sum(n for op, n in split.shards if not isinstance(op, Norm | Embed | LMHead))
    return (
        _read("weight_read", weight_bytes, gpu),
        _read("cache_read", cache_bytes, gpu),
        _compute(split, gpu, batch),
        *([_allreduce(split, gpu, batch)] if split.tensor > 1 else []),
        *([_handover(split, gpu, batch)] if split.pipeline > 1 else []),
        Formula(
            "overhead",
            "per_step + operators * per_operator + sequences * per_sequence",
            {
                "per_step": gpu.step_overhead_s,
                "operators": operators,
                "per_operator": gpu.operator_overhead_s,
                "sequences": (sequences := batch.sequences + batch.prompts),
                "per_sequence": gpu.sequence_overhead_s,
            },
            gpu.step_overhead_s + operators * gpu.operator_overhead_s + sequences * gpu.sequence_overhead_s,
            "s",
        ),
    )


def _read(name: str, size_bytes: float, gpu: Gpu) -> Formula:
    inputs = {"bytes": size_bytes, "bandwidth": gpu.memory_bytes_per_s, "efficiency": gpu.memory_efficiency}
    seconds = size_bytes / (gpu.memory_bytes_per_s * gpu.memory_efficiency)
    return Formula(name, "bytes / (bandwidth * efficiency)", inputs, seconds, "s")


def _compute(split: Split, gpu: Gpu, batch: Batch) -> Formula:
    """`matrix_peak` is the mean rate of the model's mix of weight types. Attention runs in 16 bits."""
    by_op = [(n * _matrix_flops(op, batch), _peak_flops(op, gpu)) for op, n in split.shards]
    matrix_flops, matrix_s = sum(flops for flops, _ in by_op), sum(flops / peak for flops, peak in by_op)
    attention_flops, peak_16 = sum(n * _attention_flops(op, batch) for op, n in split.shards), gpu.tflops_16 * 1e12
    inputs = {
        "matrix_flops": matrix_flops,
        "matrix_peak": matrix_flops / matrix_s,
        "attention_flops": attention_flops,
        "peak_16": peak_16,
        "efficiency": gpu.compute_efficiency,
    }
    seconds = (matrix_s + attention_flops / peak_16) / gpu.compute_efficiency
    return Formula(
        "compute", "(matrix_flops / matrix_peak + attention_flops / peak_16) / efficiency", inputs, seconds, "s"
    )


def _allreduce(split: Split, gpu: Gpu, batch: Batch) -> Formula:
    """A ring: each GPU's share goes round once to be summed and once to be copied."""
    count, gpus = split.allreduces, split.tensor
    size_bytes = batch.tokens * split.hidden * _ACTIVATION_BYTES
    latency_s, bandwidth = gpu.allreduce_latency_s * math.log2(gpus), gpu.link_bytes_per_s
    if gpus > gpu.node_devices:
        # All of a node's adapters work at once, each on its own GPU's share.
        latency_s += 2 * gpu.network_latency_s
        bandwidth = min(bandwidth, gpu.network_bytes_per_s * gpu.node_devices)
    inputs = {
        "count": count,
        "latency": latency_s,
        "gpus": gpus,
        "bytes": size_bytes,
        "link": bandwidth,
        "efficiency": gpu.link_efficiency,
    }
    seconds = count * (latency_s + 2 * (gpus - 1) / gpus * size_bytes / (bandwidth * gpu.link_efficiency))
    expression = "count * (latency + 2 * (gpus - 1) / gpus * bytes / (link * efficiency))"
    return Formula("allreduce", expression, inputs, seconds, "s")


def _handover(split: Split, gpu: Gpu, batch: Batch) -> Formula:
    """Each GPU of a stage sends its share of the activations to the next stage."""
    one_node = split.tensor * split.pipeline <= gpu.node_devices
    latency_s = gpu.allreduce_latency_s if one_node else gpu.network_latency_s
    bandwidth = gpu.link_bytes_per_s if one_node else gpu.network_bytes_per_s
    size_bytes = batch.tokens * split.hidden * _ACTIVATION_BYTES / split.tensor
    inputs = {
        "stages": split.pipeline,
        "latency": latency_s,
        "bytes": size_bytes,
        "link": bandwidth,
        "efficiency": gpu.link_efficiency,
    }
    seconds = (split.pipeline - 1) * (latency_s + size_bytes / (bandwidth * gpu.link_efficiency))
    return Formula("handover", "(stages - 1) * (latency + bytes / (link * efficiency))", inputs, seconds, "s")


def _cache_moved(op: Op, batch: Batch, kv_bytes: int) -> float:
    """A sequence reads its cache once for all its new tokens, and rewrites its state. A prompt writes both."""
    state = state_bytes(op, kv_bytes)
    read = op.kv_elements(min(batch.context, op.attended(batch.context) * batch.new_tokens)) * kv_bytes
    written = op.kv_elements(batch.prompt_len) * kv_bytes
    return batch.sequences * (read + 2 * state) + batch.prompts * (written + state)


def _matrix_flops(op: Op, batch: Batch) -> float:
    return 2 * (batch.sampled if isinstance(op, LMHead) else batch.tokens) * op.matmul_macs()


def _attention_flops(op: Op, batch: Batch) -> float:
    decode_pairs, reach = batch.sequences * batch.new_tokens * op.attended(batch.context), op.attended(batch.prompt_len)
    prompt_pairs = batch.prompts * reach * (batch.prompt_len - (reach - 1) / 2)
    return 2 * (decode_pairs * op.attention_macs() + prompt_pairs * op.attention_macs(prefill=True))


def _peak_flops(op: Op, gpu: Gpu) -> float:
    """Integer weights are widened to 16 bits before they are multiplied; fp32 runs as TF32, at half that rate."""
    rates = {"fp32": gpu.tflops_16 / 2, "fp8": gpu.tflops_fp8, "mxfp4": gpu.tflops_fp4, "nvfp4": gpu.tflops_fp4}
    return (rates.get(op.matrix_format.name) or gpu.tflops_16) * 1e12
