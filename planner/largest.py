"""The search for the largest model that some devices hold."""

from collections.abc import Callable
from dataclasses import dataclass

from waferscale.common.bisection import largest
from waferscale.common.errors import InputError
from waferscale.models.catalog import builtin_names
from waferscale.models.quantization.formats import choose_format
from waferscale.models.sizes import params, weight_bytes
from waferscale.planner.deployment import Deployment

_SMALLEST_MILLIONS, _LARGEST_MILLIONS = 10, 10**8
_PRECISION = 0.01
_CLEARLY_SMALLER = 0.6
"""A model that has fitted with this much more weight is not mapped again."""


@dataclass(frozen=True)
class Ceiling:
    dtype: str
    params: int | None
    """The largest dense model with Llama's proportions that fits has this many, or None if dense-10m does not."""
    model: str | None
    """Every command takes this name for that model."""
    builtins: tuple[str, ...]
    """These built-ins fit, largest first. Unless a context is given, each is asked for at most its own maximum."""


def find_ceiling(deploy: Callable[[str], Deployment], dtype: str, memory_bytes: int, held: dict[str, int]) -> Ceiling:
    """Bisect on the size of a dense model. `held` gathers the most weight bytes at which each built-in has fitted."""

    def fits(deployment: Deployment) -> bool:
        assert deployment.devices
        try:
            return weight_bytes(deployment.spec) <= memory_bytes and deployment.platform.fits(
                deployment.workload, deployment.devices
            )
        except InputError:  # More GPUs than this model can be cut for.
            return False

    def dense(millions: int) -> Deployment:
        return deploy(f"dense-{millions}m" if millions < 1000 else f"dense-{millions / 1000:g}b")

    builtins = []
    for deployment in sorted(
        (deploy(name) for name in builtin_names()), key=lambda deployment: -params(deployment.spec)
    ):
        name, size = deployment.spec.name, weight_bytes(deployment.spec)
        if size <= _CLEARLY_SMALLER * held.get(name, 0) or fits(deployment):
            held[name] = max(size, held.get(name, 0))
            builtins.append(name)
    high = min(8 * memory_bytes // choose_format(dtype).bits // 10**6, _LARGEST_MILLIONS) + 1
    low = max(high * 5 // 6, _SMALLEST_MILLIONS)
    while not fits(dense(low)):
        if low == _SMALLEST_MILLIONS:
            return Ceiling(dtype, None, None, tuple(builtins))
        high, low = low, max(low // 2, _SMALLEST_MILLIONS)
    spec = dense(largest(lambda millions: fits(dense(millions)), low, high, _PRECISION)).spec
    return Ceiling(dtype, params(spec), spec.name, tuple(builtins))
