"""What the fullest GPU holds, and how far the context and the users can grow."""

from bisect import bisect_left
from dataclasses import dataclass

from waferscale.common.limits import MAX_BATCH, MAX_CONTEXT
from waferscale.models.ops import Op
from waferscale.planner.explain import Formula
from waferscale.planner.gpu.device import Gpu
from waferscale.planner.gpu.split import PipelineStage, Split


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest GPU."""

    capacity_bytes: int
    weight_bytes: int
    cache_bytes: int
    """Every user's, at full length, with any recurrent state."""
    reserve_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.reserve_bytes

    @property
    def headroom_bytes(self) -> int:
        """Below zero, the shortfall."""
        return self.capacity_bytes - self.needed_bytes


def state_bytes(op: Op, kv_bytes: int) -> int:
    """Recurrent state is summed into at every token, so it is never kept below 16 bits."""
    return op.state_bytes(max(kv_bytes, 2))


def memory(split: Split, gpu: Gpu, users: int, context: int, kv_bytes: int) -> Memory:
    held = _users_held(split, users)
    stages = (
        Memory(gpu.memory_bytes, stage.weight_bytes, held * _user_bytes(stage, context, kv_bytes), gpu.reserve_bytes)
        for stage in split.stages
    )
    return max(stages, key=lambda stage: stage.needed_bytes)


def most_users(split: Split, gpu: Gpu, context: int, kv_bytes: int) -> int:
    free = gpu.memory_bytes - gpu.reserve_bytes
    most = min((free - stage.weight_bytes) // max(1, _user_bytes(stage, context, kv_bytes)) for stage in split.stages)
    return max(0, min(most * split.layout.attention_dp, MAX_BATCH))


def longest_context(split: Split, gpu: Gpu, users: int, kv_bytes: int) -> int:
    def overflows(context: int) -> bool:
        return memory(split, gpu, users, context, kv_bytes).headroom_bytes < 0

    return bisect_left(range(1, MAX_CONTEXT + 1), True, key=overflows)


def memory_formulas(split: Split, held: Memory, users: int) -> tuple[Formula, ...]:
    users = _users_held(split, users)
    cache = {"users": users, "bytes_per_user": held.cache_bytes // users}
    parts = {
        "memory": held.capacity_bytes,
        "weights": held.weight_bytes,
        "cache": held.cache_bytes,
        "reserve": held.reserve_bytes,
    }
    return (
        Formula("cache", "users * bytes_per_user", cache, held.cache_bytes, "B"),
        Formula("headroom", "memory - weights - cache - reserve", parts, held.headroom_bytes, "B"),
    )


def _users_held(split: Split, users: int) -> int:
    """Count the users of the fullest data-parallel group."""
    return -(-users // split.layout.attention_dp)


def _user_bytes(stage: PipelineStage, context: int, kv_bytes: int) -> int:
    return sum(n * (each.op.kv_bytes(context, kv_bytes) + state_bytes(each.op, kv_bytes)) for each, n in stage.stateful)
