"""The simulated question: which replicas serve this traffic within its targets at the least cost?

More replicas are taken never to make a request slower. The analytic figures rule out most shapes and say where to
start, and simulations decide.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from waferscale.planner.deployment import WAFER
from waferscale.planner.replicas import Replicas, Scheduling
from waferscale.planner.search.best_first import Attempt, Search
from waferscale.planner.search.demand import Demand, Verdict
from waferscale.planner.search.designs import Designer
from waferscale.planner.search.loads import cheapest_tokens, fewest_devices, promise
from waferscale.planner.search.shapes import Shape, Survey
from waferscale.planner.search.tuning import Tuner
from waferscale.planner.serving.trials import Trial
from waferscale.planner.targets import LatencyTargets

_ALIKE, _MIXED, _SHARING = 1.25, 1.6, 3.0
"""A simulation may beat the analytic figures by these factors: with requests that are alike, with mixed lengths, and
with shared prefixes or users who pause."""
_FIRST_STRIDE = 0.04
_RELAXED = 1.25
"""A target that is out of reach is replaced by this multiple of the best time that can be reached."""


@dataclass(frozen=True, eq=False)
class Choices:
    """What the search may choose for one pool. None leaves the replicas, or the limit on their requests, to it."""

    survey: Survey
    scheduling: Scheduling
    replicas: int | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Answer:
    trial: Trial
    met: bool
    """Whether the targets hold with the headroom."""
    at_best: Trial | None = None
    """If they are out of reach, this gives each request a replica, and `trial` meets targets a little short of that."""

    @property
    def rank(self) -> tuple[float, ...]:
        """Those that meet the targets come by their cost, and then the others by how far they fall short."""
        trial = self.at_best or self.trial
        if self.met or (trial.met and not self.at_best):
            return not self.met, trial.usd_per_hour is None, cost_of(trial)
        return 2, not trial.sustained, max(trial.ratios)


def cost_of(trial: Trial) -> float:
    return trial.devices if trial.usd_per_hour is None else trial.usd_per_hour


class Sizing:
    """The search for one pool's replicas, beside a `prefill` pool if that runs the prompts."""

    def __init__(self, demand: Demand, choices: Choices, prefill: Replicas | None = None, tunes: bool = True) -> None:
        """Unless it `tunes`, the replicas keep the scheduler's own settings."""
        self._demand, self._choices, self._prefill, self._tunes = demand, choices, prefill, tunes
        self._miss: Verdict | None = None
        self.kept_waiting: list[Shape] = []
        """Some replicas of these shapes were fast enough, and missed only the TTFT."""
        self.designer, self._typical = cache(self._new_designer), cache(self._with_typical_memory)

    def attempts(self, search: Search[Trial], shapes: Sequence[Shape] | None = None) -> list[Attempt]:
        return [self._attempt(search, shape) for shape in shapes or self._choices.survey.shapes]

    def answer(self, search: Search[Trial]) -> Answer | None:
        """Give the cheapest replicas, or else say how near they come. Returns None if nothing fits."""
        demand, choices = self._demand, self._choices
        if found := search.run(self.attempts(search)):
            return Answer(found, True)
        if not choices.survey.shapes:
            return None
        if not choices.replicas:
            return self._nearest()
        if demand.targets.headroom and math.isfinite(demand.traffic.rate):
            bare = replace(demand, targets=replace(demand.targets, headroom=0))
            other = Sizing(bare, choices, self._prefill, self._tunes).answer(Search())
            return other and Answer(replace(other.trial, targets=demand.targets), False)
        main = self.designer(self._quickest).replicas(choices.replicas, choices.limit)
        return Answer(demand.settled(self._miss.trial if self._miss else self._trial(main)), False)

    def at_best(self, shape: Shape | None = None) -> Trial:
        """Give every request a replica of its own, which is as fast as this shape, or else the quickest, can be."""
        designer = self.designer(shape or self._quickest)
        limit = self._choices.limit or (1 if designer.shape.deployment.kind == WAFER else None)
        return self._trial(designer.replicas(designer.ample, limit))

    def _nearest(self) -> Answer:
        best, asked = self.at_best(), self._demand.targets
        wait, pace = (max(_RELAXED * ratio, 1) for ratio in best.ratios)
        relaxed = replace(
            asked,
            max_ttft_s=asked.max_ttft_s and asked.max_ttft_s * wait,
            tokens_per_s=asked.tokens_per_s and asked.tokens_per_s / pace,
        )
        search = Search[Trial]()
        sizing = Sizing(replace(self._demand, targets=relaxed), self._choices, self._prefill, tunes=False)
        found = search.run(sizing.attempts(search, [self._quickest]))
        return Answer(replace(found, targets=asked) if found else best, False, best)

    def _attempt(self, search: Search[Trial], shape: Shape) -> Attempt:
        """Step away from the analytic count of replicas in growing strides, and bisect once the answer is enclosed."""
        fixed, (each, beside) = self._choices.replicas, self._costs(shape)
        yield beside + each * (fixed or 1)
        if self._lone_shortfall(shape) > self._slack:
            return
        expected = self._expected(shape)
        low, high = (fixed - 1, fixed + 1) if fixed else (math.ceil(expected / self._slack) - 1, math.inf)
        count, stride, failures = math.ceil(expected), max(1, int(_FIRST_STRIDE * expected)), 0
        yield beside + each * (low + 1)
        tuner = self._tuner(shape)
        while low < (most := min(high - 1, _most_within(search.ceiling - beside, each))):
            # A shape that has met the targets nowhere yet is ruled out by one miss, with all that the best costs.
            count = int(most if high == math.inf > most else min(max(count, low + 1), most))
            if (verdict := tuner.tune(count)).miss <= 1:
                search.offer(verdict.trial, cost_of(verdict.trial))
                halfway, modest = (low + count + 1) // 2, max(math.ceil(expected), 3 * count // 4)
                high, count = count, min(max(count - stride, halfway), modest)
            else:
                self._note_miss(shape, verdict)
                failures, low = failures + 1, count
                if most == math.inf and self._out_of_reach(shape, count, failures):
                    return
                enough = math.ceil(count * verdict.load)
                count = int(min(max(count + stride, enough), (count + high) / 2))
            stride *= 2
            if search.best:  # Until there is an answer, nothing bounds the other shapes.
                yield beside + each * (low + 1)

    def _costs(self, shape: Shape) -> tuple[float, float]:
        """Give the cost of a replica and that of the prefill pool: in dollars if both have a price, else in devices."""
        price, prefill = shape.deployment.pricing.usd_per_hour, self._prefill
        beside = prefill.usd_per_hour if prefill else 0
        if price is None or beside is None:
            return shape.devices, prefill.devices if prefill else 0
        return shape.devices * price, beside

    def _note_miss(self, shape: Shape, verdict: Verdict) -> None:
        if verdict.pace <= 1 and verdict.load == 1 and shape not in self.kept_waiting:
            self.kept_waiting.append(shape)
        self._miss = min(self._miss or verdict, verdict, key=lambda each: each.miss)

    def _out_of_reach(self, shape: Shape, count: int, failures: int) -> bool:
        """After a second miss, it is worth asking whether a replica for every request would do."""
        return count >= self.designer(shape).ample or (failures == 2 and not self.at_best(shape).met)

    def _tuner(self, shape: Shape) -> Tuner:
        choices, demand = self._choices, self._demand
        limits = self._tunes and bool(demand.targets.tokens_per_s) and not (choices.limit or demand.traffic.users)
        chunks = (
            self._tunes and shape.deployment.kind != WAFER and not (choices.scheduling.step_tokens or self._prefill)
        )
        return Tuner(self.designer(shape), partial(demand.judge, prefill=self._prefill), choices.limit, limits, chunks)

    def _expected(self, shape: Shape) -> float:
        """Count the replicas that the analytic figures need, to sustain the load at the speed."""
        traffic, typical = self._demand.padded, self._typical(shape)
        ask = partial(fewest_devices, traffic.users) if traffic.users else cheapest_tokens
        speed = self._demand.targets.tokens_per_s
        found = promise(typical, ask(LatencyTargets(tokens_per_s=speed))) or typical.forecast(1)
        if found and traffic.users:
            return traffic.users / found.speed.users
        return traffic.rate * found.speed.request_s / found.speed.users if found and math.isfinite(traffic.rate) else 1

    def _lone_shortfall(self, shape: Shape) -> float:
        found = self._typical(shape).forecast(1)
        return self._demand.targets.shortfall(found.speed) if found else math.inf

    @cached_property
    def _quickest(self) -> Shape:
        """This is the smallest shape on which a lone request comes about as near to the targets as on any."""
        shapes = self._choices.survey.shapes
        least = min(map(self._lone_shortfall, shapes))
        return next(shape for shape in shapes if self._lone_shortfall(shape) <= least * shape.precision.speed)

    @cached_property
    def _slack(self) -> float:
        traffic = self._demand.traffic
        if traffic.prefixes or (traffic.users and traffic.idle_s is not None and traffic.idle_s.any()):
            return _SHARING
        return _MIXED if traffic.prompt_len.std() or traffic.output_len.std() else _ALIKE

    def _with_typical_memory(self, shape: Shape) -> Shape:
        """A design has room for the longest request, but a typical one takes less, and may find its prefix cached."""
        workload = shape.deployment.workload
        cached = min(int(self._demand.traffic.prefix_len.mean()), workload.prompt_len - 1)
        context = workload.context if self._slack == _ALIKE else workload.prompt_len + workload.output_len
        typical = replace(workload, context=context, prefix_len=max(cached, workload.prefix_len))
        return shape if typical == workload else Shape(replace(shape.deployment, workload=typical), shape.tell)

    def _new_designer(self, shape: Shape) -> Designer:
        return Designer(shape, self._demand.traffic, self._choices.scheduling)

    def _trial(self, main: Replicas) -> Trial:
        return Trial(self._demand.traffic, self._demand.targets, main, self._prefill)


def _most_within(budget: float, each: float) -> float:
    """Count the most replicas that cost less than a budget."""
    return math.ceil(budget / each - 1e-9) - 1 if each and math.isfinite(budget) else math.inf if budget > 0 else 0
