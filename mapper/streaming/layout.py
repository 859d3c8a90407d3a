"""The stages of a mapping that streams.

A core has only its own share of the DRAM's bandwidth, so a stage that leaves cores out, or waits for another, wastes
theirs. Each wafer is therefore divided whole: among one stage, or a few equal ones that work on different passes.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from waferscale.common.bisection import largest
from waferscale.common.errors import NoFit
from waferscale.common.limits import MAX_REGIONS, MAX_WAFERS
from waferscale.mapper.diagnose import out_of_buffers, out_of_dram
from waferscale.mapper.lowering.builder import Pass
from waferscale.mapper.partition.beam import Floats
from waferscale.mapper.partition.coarsen import Cluster, coarsen, merge
from waferscale.mapper.problem import Mapping, MappingProblem, PlacedStage, Shard, title
from waferscale.mapper.streaming.forecast import Division, Forecast, Forecaster
from waferscale.mapper.streaming.residency import Residency
from waferscale.wafer.ir.memory import cdiv, fewest_cores, union
from waferscale.wafer.ir.program import Region

_COUNTS = (1, 2, 4, 8, 16, 32)
"""A wafer is divided among so many equal stages."""
_ATTEMPTS, _SMALLER = 4, 0.8
"""So many forecasts are laid out. After one that does not fit, those for its stages need this part of its buffers."""
_EVENNESS = 1000
"""The largest stage is within one part in so many of the least that it could be."""
_FINER = 4
"""For the long chunks of a prompt, MLPs are also tried in so many times the pieces."""
_SPLIT_ABOVE = 4
"""An operator is split if its buffers take more than was forecast, and more than this part of the SRAM: a quarter."""

Cuts = list[list[Sequence[Cluster]]]
"""The clusters of each stage of each wafer."""


class _Choice(NamedTuple):
    forecast: Forecast
    cuts: Cuts
    transposed: bool


class StreamingMapper:
    def __init__(self, problem: MappingProblem) -> None:
        self.problem = problem = problem.partitioned.off_schedule
        self._fixed_cuts = bool(problem.cuts or problem.layers_per_stage)
        self._residency = cache(partial(Residency, problem))
        self._forecaster = cache(partial(Forecaster, problem))
        self._tightest, self._choices, self._best = cache(self._lay_out_tightly), cache(self._rank), cache(self._search)

    def fits(self, wafers: int) -> bool:
        return self.problem.least_wafers <= wafers and isinstance(self._tightest(wafers)[0], Mapping)

    def fewest(self) -> int | None:
        least = wafers = self.problem.least_wafers
        while wafers <= MAX_WAFERS and not self.fits(wafers):
            # Once each cluster has a wafer of its own, more cannot help.
            if wafers >= min(MAX_WAFERS, len(self._clusters)) or self.failure(wafers).reason == "core_budget":
                return None
            least, wafers = wafers + 1, min(wafers + 1 + wafers // 2, MAX_WAFERS)
        return largest(lambda count: not self.fits(count), least - 1, wafers) + 1 if wafers <= MAX_WAFERS else None

    def failure(self, wafers: int) -> NoFit:
        found = self._tightest(wafers)[0] if self.problem.least_wafers <= wafers else out_of_dram(self.problem, wafers)
        assert isinstance(found, NoFit)
        return found

    def map(self, wafers: int) -> Mapping:
        if not self.fits(wafers):
            raise self.failure(wafers)
        return self._best(wafers)

    def forecast_request(self, wafers: int) -> tuple[float, float] | None:
        """Estimate a request's cycles, and those of its prompt among them. None says that it may not fit."""
        if not (self.problem.lengths and self.fits(wafers) and (choices := self._choices(wafers))):
            return None
        return choices[0].forecast.cycles * self.problem.lengths.output, choices[0].forecast.prompt_cycles

    def _search(self, wafers: int) -> Mapping:
        tight, cuts = self._tightest(wafers)
        assert isinstance(tight, Mapping)
        if self.problem.objective == "cores":
            return tight if self.problem.region else self._smallest(cuts)
        choices = self._choices(wafers)
        for _ in range(_ATTEMPTS):
            if not choices:
                break
            best = choices[0]
            if isinstance(mapping := self._lay_out(best.cuts, best), Mapping):
                return mapping
            room = _SMALLER * best.forecast.buffer_bytes
            choices = [each for each in choices if each.cuts is not best.cuts or each.forecast.buffer_bytes < room]
        return tight

    def _rank(self, wafers: int) -> list[_Choice]:
        return sorted(self._every_choice(wafers), key=lambda each: each.forecast.cycles)

    def _every_choice(self, wafers: int) -> Iterator[_Choice]:
        """Where the cuts or the regions are given, only the sizes of pass are open, and a typical stage decides."""
        tight, tight_cuts = self._tightest(wafers)
        assert isinstance(tight, Mapping)
        # Operators that must be split even for one token get twice the pieces, to leave room for more.
        split = Counter(
            s.index for s in max((stage.shards for stage in tight.stages), key=len) if s.op.layer is not None
        )
        pieces = 2 * most if (most := max(split.values(), default=1)) > 1 else 1
        if self._fixed_cuts or self.problem.region:
            typical = sorted(tight.stages, key=lambda stage: stage.region.cores)[len(tight.stages) // 2].region
            for forecast in self._forecaster((typical,), pieces).forecasts(Division(len(tight.stages), typical)):
                yield _Choice(forecast, tight_cuts, typical.transposed)
            return
        finer = [pieces * _FINER] if self.problem.lengths else []
        for each_pieces, (region, count) in product([pieces, *finer], self._equal_regions.items()):
            forecaster, stages = self._forecaster(tuple(self._equal_regions), each_pieces), wafers * count
            cycles, sizes = self._amounts(forecaster.op_cycles(region, stages)), self._sizes
            for balanced in (cycles, sizes)[: 1 + (stages > 1)]:
                cuts = self._cuts(wafers, count, balanced)
                lengths = [len(each) for own in cuts for each in own]
                if len(lengths) == stages or count == 1:
                    totals = (np.add.reduceat(each, np.cumsum([0, *lengths[:-1]])) for each in (cycles, sizes))
                    division = Division(len(lengths), region, *(each.max() / each.mean() for each in totals))
                    yield from (_Choice(each, cuts, region.transposed) for each in forecaster.forecasts(division))

    @cached_property
    def _equal_regions(self) -> dict[Region, int]:
        """The first region of a wafer, either way round, for each count of stages that it holds."""
        found = {count: list(self._regions(0, [1] * count, self.problem.hardware.height)) for count in _COUNTS}
        return {way: count for count, each in found.items() if len(each) == count for way in self._ways_round(each[0])}

    def _smallest(self, cuts: Cuts) -> Mapping:
        """Use as few rows of each mesh as will do."""
        height = self.problem.hardware.height
        too_few = largest(lambda rows: isinstance(self._lay_out(cuts, height=rows), NoFit), 0, height)
        mapping = self._lay_out(cuts, height=too_few + 1)
        assert isinstance(mapping, Mapping)
        return mapping

    def _lay_out_tightly(self, wafers: int) -> tuple[Mapping | NoFit, Cuts]:
        """Keep no more buffers than were promised, in few stages. More may fit where one does not, as they pad less."""
        problem, hardware = self.problem, self.problem.hardware
        counts = [] if self._fixed_cuts else list(_COUNTS[2::2])
        if problem.region and not self._fixed_cuts:
            most = min((hardware.width // problem.region[0]) * (hardware.height // problem.region[1]), MAX_REGIONS)
            counts = union(np.geomspace(1, most, 1 + 8 * most.bit_length()).round().astype(np.int64)).tolist()[1:]
        first = self._lay_out(cuts := self._cuts(wafers, 1, self._sizes))
        for count in counts if isinstance(first, NoFit) and first.reason != "core_budget" else ():
            if isinstance(found := self._lay_out(cuts := self._cuts(wafers, count, self._sizes)), Mapping):
                return found, cuts
        return first, cuts

    @cached_property
    def _clusters(self) -> list[Cluster]:
        """Operators are split as they would be on a wafer whose SRAM held as much as both memories."""
        hardware = self.problem.hardware
        roomy = replace(hardware, sram_bytes=hardware.sram_bytes + hardware.core_dram_bytes)
        return coarsen(replace(self.problem, hardware=roomy))

    @cached_property
    def _sizes(self) -> Floats:
        return self._amounts(self.problem.op_bytes)

    def _amounts(self, of_ops: Sequence[float]) -> Floats:
        """Share an amount for each operator out among the clusters."""
        return np.array([1 + sum(of_ops[each.index] * _share(each) for each in own.shards) for own in self._clusters])

    def _cuts(self, wafers: int, count: int, amounts: Floats) -> Cuts:
        """Give each wafer `count` stages with amounts as equal as can be, unless the cuts are given."""
        parts = [self._clusters[start:stop] for start, stop in pairwise(_even_cuts(amounts, wafers * count))]
        if self._fixed_cuts:
            return [[[each] for each in own] for own in parts]
        count = cdiv(len(parts), wafers)
        return [list(parts[first : first + count]) for first in range(0, len(parts), count)]

    def _lay_out(self, cuts: Cuts, choice: _Choice | None = None, height: int | None = None) -> Mapping | NoFit:
        problem, stages = self.problem, list[PlacedStage]()
        for wafer, own in enumerate(cuts):
            sizes = self._sizes[len(stages) : len(stages) + len(own)].tolist() if self._fixed_cuts else [1] * len(own)
            regions = list(self._regions(wafer, sizes, height or problem.hardware.height))
            if len(regions) < len(own):
                subject = title(problem.spec, merge(own[len(regions)]))
                return out_of_dram(problem, len(cuts), subject, None, tuple(stages))
            for clusters, region in zip(own, regions, strict=True):
                if isinstance(stage := self._stage(clusters, region, choice), NoFit):
                    return replace(stage, placed=tuple(stages))
                stages.append(stage)
        return Mapping(problem, tuple(stages))

    def _stage(self, clusters: Sequence[Cluster], region: Region, choice: _Choice | None) -> PlacedStage | NoFit:
        """Choose what stays in SRAM, and without a forecast the way round that streams quickest."""
        problem, hardware, shards = self.problem, self.problem.hardware, merge(clusters)
        passes = [
            Pass(size, problem.context) for size in sorted({min(problem.microbatch, problem.batch), problem.microbatch})
        ]
        if problem.product not in (None, "broadcast") and problem.can_shard_tokens:
            passes.append(Pass(1, problem.context, problem.product))
        ways, room = list(self._ways_round(region)), hardware.usable_bytes // 2
        if choice:
            passes, ways = [*choice.forecast.passes, *passes], [ways[choice.transposed]]
            room = max(choice.forecast.buffer_bytes, hardware.usable_bytes // _SPLIT_ABOVE)
        found = []
        for turned in ways:
            placement = self._residency(turned.rows, turned.columns, turned.site(hardware)).choose(shards, passes, room)
            over = placement.buffer_bytes > hardware.usable_bytes, placement.dram_bytes > hardware.core_dram_bytes
            found.append((over, placement.cycles, turned, placement))
        (over, _, region, placement), name = min(found, key=lambda each: each[:2]), title(problem.spec, shards)
        if over[0]:
            return out_of_buffers(problem, name, region, placement.buffer_bytes)
        if over[1]:
            return out_of_dram(problem, region.wafer + 1, name, placement.dram_bytes)
        return PlacedStage(name, region, placement.shards)

    def _ways_round(self, region: Region) -> Iterator[Region]:
        """Rows that would hold only padding are left out, unless the stage's size is given."""
        problem = self.problem
        for transposed in (False, True):
            turned = replace(region, transposed=transposed)
            if problem.region or problem.spec.network or problem.hardware.dram_placement == "edge":
                yield turned
            else:
                rows = int(fewest_cores(problem.spec.hidden, np.array(turned.rows)))
                yield replace(turned, width=rows) if transposed else replace(turned, height=rows)

    def _regions(self, wafer: int, sizes: Sequence[float], height: int) -> Iterator[Region]:
        """Share a wafer out in proportion, in a snake of strips. With DRAM at the sides, there is only one strip."""
        hardware, given = self.problem.hardware, self.problem.region
        most = 1 if hardware.dram_placement == "edge" else hardware.width
        if given:
            each, most = height // given[1], hardware.width // given[0] * (most > 1 or given[0] == hardware.width)
        else:
            strips = 2 ** max(round(math.log2(len(sizes) * hardware.width / height) / 2), 0)
            each = min(cdiv(len(sizes), min(strips, most)), height)
        groups = [sizes[first : first + each] for first in range(0, len(sizes), each)][:most]
        widths = [given[0]] * len(groups) if given else _shares(list(map(sum, groups)), hardware.width)
        for number, (x, width, group) in enumerate(zip(accumulate(widths, initial=0), widths, groups, strict=False)):
            lengths = [given[1]] * len(group) if given else _shares(group, height)
            for y, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
                left, top = hardware.width - x - width if wafer % 2 else x, height - y - length if number % 2 else y
                yield Region(wafer, left, top, width, length)


def _even_cuts(amounts: Floats, parts: int) -> list[int]:
    """Cut a sequence so that its largest part is least, and each cut is as near to an even share as that allows."""
    if parts >= len(amounts):
        return list(range(len(amounts) + 1))
    totals = np.cumsum([0, *amounts])
    listed = totals.tolist()

    def earliest(limit: float) -> list[int]:
        """List where each part must begin for the rest to keep to the limit."""
        starts = [len(amounts)]
        for _ in range(parts):
            starts.append(bisect_left(listed, listed[starts[-1]] - limit))
        return starts[::-1]

    unit = listed[-1] / parts / _EVENNESS
    limit = unit * (1 + largest(lambda units: earliest(units * unit)[0] > 0, 0, parts * _EVENNESS + 1))
    cuts = [0]
    for number, least in enumerate(earliest(limit)[1:], 1):
        most = min(int(totals.searchsorted(totals[cuts[-1]] + limit, "right")) - 1, len(amounts) - parts + number)
        cuts.append(max(min(int(abs(totals - totals[-1] * number / parts).argmin()), most), least, cuts[-1] + 1))
    return cuts


def _share(shard: Shard) -> float:
    return len(shard.outer) * len(shard.inner) / math.prod(shard.op.shard_axes())


def _shares(sizes: Sequence[float], cores: int) -> list[int]:
    """Give each at least one core, and the others in proportion. Equal sizes get equal shares."""
    return [1 + int(size * (cores - len(sizes)) / sum(sizes)) for size in sizes]
