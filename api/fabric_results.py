"""What the fabric's experiments return. Each public field is the JSON key of the same name."""

from dataclasses import dataclass, field

from waferscale.api.records import Result
from waferscale.wafer.fabric.topology import LinkLoad, LinkLoads


@dataclass(frozen=True)
class Fabric:
    """The figures of the hardware that the simulator uses."""

    name: str
    width: int
    height: int
    wavelet_bytes: int
    hop_cycles: int
    ramp_cycles: int
    queue_wavelets: int
    colors: int


@dataclass(frozen=True, kw_only=True)
class Simulated:
    """One run of the simulator."""

    wavelet_hops: int
    busiest_links: tuple[LinkLoad, ...]
    link_wavelets: list[list[list[int]]] | None = field(repr=False)
    """The load of each link, indexed [y][x][+x, -x, +y, -y], is here when `links` was asked for."""
    host_seconds: float = field(compare=False)
    _links: LinkLoads = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class OfferedRate(Simulated):
    """Rates are wavelets a core and cycle. The warm-up counts in `wavelet_hops`, but not in the links' loads."""

    rate: float
    status: str
    """The state is `stable`, `saturated` or `deadlocked`."""
    latency_cycles: float | None
    accepted: float
    cycles: int
    warmup_cycles: int
    max_link_utilisation: float
    deadlock: tuple[LinkLoad, ...]


@dataclass(frozen=True, kw_only=True)
class PatternResult(Result):
    experiment: str = "pattern"
    hardware: Fabric
    pattern: str
    routing: str
    seed: int
    idle_latency_cycles: float
    """The mean latency with no other traffic is modelled."""
    rate_bound: float
    """The rate that fills the busiest link or ramp is modelled."""
    highest_stable_rate: float | None
    status: str
    """This and the next two are of the last rate, which is often the only one."""
    latency_cycles: float | None
    accepted: float
    wavelet_hops: int
    host_seconds: float = field(compare=False)
    loads: tuple[OfferedRate, ...]


@dataclass(frozen=True, kw_only=True)
class CollectiveCase(Simulated):
    algorithm: str | None
    """A multicast has no algorithm."""
    wavelets: int
    analytic_cycles: float
    simulated_cycles: int
    colors: int


@dataclass(frozen=True, kw_only=True)
class CollectiveResult(Result):
    experiment: str = "collective"
    hardware: Fabric
    collective: str
    wavelet_hops: int
    host_seconds: float = field(compare=False)
    runs: tuple[CollectiveCase, ...]

    def fastest(self, wavelets: int) -> CollectiveCase:
        return min((run for run in self.runs if run.wavelets == wavelets), key=lambda run: run.simulated_cycles)


@dataclass(frozen=True)
class Message:
    source: tuple[int, int]
    destination: tuple[int, int]
    hops: int
    alone_cycles: int
    """The message's time on an empty mesh is modelled."""


@dataclass(frozen=True, kw_only=True)
class MessagesResult(Simulated, Result):
    experiment: str = "messages"
    hardware: Fabric
    wavelets: int
    messages: tuple[Message, ...]
    uncontended_cycles: int
    """The time of the slowest message alone is modelled."""
    simulated_cycles: int
    """The time runs until all the messages have arrived."""
