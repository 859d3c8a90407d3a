"""Capacity and speed of a model served on GPUs. Every figure is modelled: see docs/gpu.md."""

from waferscale.planner.gpu.device import ENGINES, Gpu, gpu_names, is_gpu, load_gpu, override_gpu
from waferscale.planner.gpu.layout import Layout, Parallelism
from waferscale.planner.gpu.plan import GpuPlan
from waferscale.planner.gpu.timing import Batch

__all__ = [
    "ENGINES",
    "Batch",
    "Gpu",
    "GpuPlan",
    "Layout",
    "Parallelism",
    "gpu_names",
    "is_gpu",
    "load_gpu",
    "override_gpu",
]
