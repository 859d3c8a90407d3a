"""Serving on GPUs, as the planner's questions need it. The model itself is in `planner.gpu`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from waferscale.common.format import format_bytes
from waferscale.common.limits import MAX_DEVICES
from waferscale.models.spec import ModelSpec
from waferscale.planner.gpu import Gpu, GpuPlan, plan_gpu, step_seconds
from waferscale.planner.platform import Capacity, ReplicaMemory, ServingEstimate, Shortage, Workload


@dataclass(frozen=True)
class OnGpus:
    spec: ModelSpec
    gpu: Gpu
    kv_dtype: str
    tensor: int | None = None

    def fewest(self, workload: Workload) -> int | None:
        plan = self._plan(workload, None)
        return plan.devices if plan.fits else None

    def fits(self, workload: Workload, devices: int) -> bool:
        return self._plan(workload, devices).fits

    def serve(self, workload: Workload, devices: int | None) -> ServingEstimate:
        plan = self._plan(workload, devices)
        held, split = plan.memory, plan.split
        if plan.speed is None:
            raise _shortage(plan)
        ways = [f"{split.tensor}-way tensor parallel"] if split.tensor > 1 else []
        ways += [f"{split.pipeline} pipeline stages"] if split.pipeline > 1 else []
        return ServingEstimate(
            workload=workload,
            devices=plan.devices,
            layout=", ".join(ways) or "not split",
            memory=ReplicaMemory("the fullest GPU", **vars(held), headroom_bytes=held.headroom_bytes),
            speed=plan.speed,
            limit=plan.limit,
            formulas=plan.formulas,
            verify_s=partial(step_seconds, plan),
        )

    def capacity(self, workload: Workload, devices: int, most_context: int) -> Capacity:
        plan = self._plan(workload, devices)
        return Capacity(min(plan.longest_context, most_context), plan.most_users)

    def sizes(self, fewest: int) -> Sequence[int]:
        """Return the powers of two up to a node or four times the fewest, whichever is more."""
        group = self.tensor or 1
        most = min(max(self.gpu.node_devices, 4 * fewest), MAX_DEVICES, self.spec.layers * (self.tensor or fewest * 8))
        counts = {fewest, self.gpu.node_devices, *(group * 2**power for power in range(most.bit_length()))}
        return sorted(count for count in counts if fewest <= count <= most and count % group == 0)

    def _plan(self, workload: Workload, devices: int | None) -> GpuPlan:
        load = {key: value for key, value in vars(workload).items() if key != "prefix_len"}
        return plan_gpu(self.spec, self.gpu, **load, devices=devices, tensor=self.tensor, kv_dtype=self.kv_dtype)


def _shortage(plan: GpuPlan) -> Shortage:
    held, size = plan.memory, partial(format_bytes, binary=False)
    which = "The GPU" if plan.devices == 1 else f"The fullest of {plan.devices:,} GPUs"
    message = (
        f"{which} needs {size(held.needed_bytes)} for weights ({size(held.weight_bytes)}), KV cache "
        f"({size(held.cache_bytes)}) and the runtime ({size(held.reserve_bytes)}), and {plan.gpu.name} has "
        f"{size(held.capacity_bytes)}."
    )
    return Shortage("gpu_memory", plan.gpu.name, held.needed_bytes, held.capacity_bytes, message)
