"""Write a partitioner, and try to beat ours"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import networkx as nx

import waferscale as ws
from waferscale.lessons.kit import Change, Exercise, bars, floorplans, listing, predict, say, show

CHANGE = Change("stages", range(1, 11), 8, "cut it into more stages. Does that catch up with ours?")
if TYPE_CHECKING:
    Graph: TypeAlias = nx.DiGraph[str]


def yours(graph: "Graph", stages: int) -> list[list[str]]:
    """Give each stage about as many of the model's bytes."""
    sizes = nx.get_node_attributes(graph, "sram_bytes")
    parts: dict[int, list[str]] = {}
    placed, total = 0, sum(sizes.values())
    for name in nx.topological_sort(graph):
        parts.setdefault(placed * stages // total, []).append(name)
        placed += sizes[name]
    return list(parts.values())


def mapped(partitioner: Callable[["Graph"], list[list[str]]] | None = None) -> ws.MapResult:
    """Map the toy model for throughput: with a partitioner, or else with the mapper's own."""
    return ws.map_model("toy", hw="teach", objective="throughput", mapper=partitioner)


def slowest(result: ws.MapResult) -> float:
    return max(stage.busy_cycles for stage in result.stages)


def teach(stages: int = 3) -> None:
    graph = ws.operator_graph("toy")
    say(f"""Lesson 8's model is a graph of {len(graph)} operators, with an arrow wherever one needs another's result. A
        partitioner cuts it into stages, in an order that follows the arrows. The mapper then gives each stage a
        rectangle of cores. Here is a simple partitioner, which you can edit:""")
    listing(yours)
    say("""The goal is throughput: the tokens a second for many users together, which the slowest stage sets. Ours
        searches among many partitions, with a model of their cycles.""")
    guess = predict(f"what percentage of our throughput does this reach, with {stages} stages?", "%")

    runs = {"yours": mapped(partial(yours, stages=stages)), "ours": mapped()}

    share = slowest(runs["ours"]) / slowest(runs["yours"])
    guess.reveal(100 * share)
    floorplans(runs)
    for name, run in runs.items():
        busy = {chr(ord("A") + index): stage.busy_cycles for index, stage in enumerate(run.stages)}
        bars(f"Modelled cycles of each stage: {name}", busy)
    clock = runs["ours"].settings.clock_hz
    cycles = {name: slowest(run) for name, run in runs.items()}
    rates = (f"{name:>10} = {clock:,.0f} / {each:,.0f} = {clock / each:,.0f}" for name, each in cycles.items())
    show("throughput = clock / the slowest stage", *rates)
    verdict = "You beat ours." if share > 1.0001 else "You tie with ours." if share > 0.9999 else "Ours is still ahead."
    mine, ours = (run.timing.cycles_per_token for run in runs.values())
    own = [stage.busy_cycles for stage in runs["yours"].stages]
    say(f"""{verdict} The limit is the slowest stage. Yours takes {max(own) * len(own) / sum(own) - 1:.0%} longer than
        your mean, which is what better balance might gain. The other lever is the number of stages, of which ours has
        {len(runs["ours"].stages)}: each has less to do, but on fewer cores. One user's token takes {mine:,.0f} cycles
        with yours and {ours:,.0f} with ours.""")
    say("Now take the source and edit `yours`. A node also has its `kind`, its `layer` and its multiply-adds, `macs`.")


def exercise() -> Exercise:
    order = list(nx.topological_sort(ws.operator_graph("toy")))
    stages = {first: mapped(partial(in_two, first=first)).stages for first in range(1, len(order))}
    cycles = {first: max(stage.busy_cycles for stage in both) for first, both in stages.items()}
    best = min(cycles, key=cycles.__getitem__)
    ties = [first for first in cycles if cycles[first] < cycles[best] + 1]

    def attempt(first: float) -> str | None:
        if first not in stages:
            return f"the first stage gets a whole number of operators, from 1 to {len(stages)}."
        one, two = (stage.busy_cycles for stage in stages[int(first)])
        took = f"the stages then take {one:,.0f} and {two:,.0f} cycles."
        return None if first in ties else f"{took} {'A later' if first < best else 'An earlier'} cut does better."

    return Exercise(
        f"""Cut the {len(order)} operators, in their order, into just two stages. How many go into the first, for the
        highest throughput?""",
        answer=best,
        unit="operators",
        hint="Try every cut.",
        working=f"Of all {len(stages)} cuts, the one after {order[best - 1]} is best, at {cycles[best]:,.0f} cycles.",
        objection=attempt,
        ties=ties,
    )


def in_two(graph: "Graph", first: int) -> list[list[str]]:
    order = list(nx.topological_sort(graph))
    return [order[:first], order[first:]]


if __name__ == "__main__":
    teach()
