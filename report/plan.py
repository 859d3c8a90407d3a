"""`plan` in the terminal."""

import shlex
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from waferscale.api.largest import LargestModels
from waferscale.api.plan_failure import PlanFailure
from waferscale.api.planning import Plan
from waferscale.common.format import counted, format_bytes, format_count, format_seconds, plain_text
from waferscale.planner.deployment import Target
from waferscale.report.figures import PointTable, add_row, assumption_table, devices, dollars, table
from waferscale.report.text import number, remedy_list, rows

_BLANK = Text()


def render(result: Plan | PlanFailure | LargestModels, explain: bool = False) -> RenderableType:
    if isinstance(result, LargestModels):
        return Group(*_largest(result))
    return Group(*(_failure(result) if isinstance(result, PlanFailure) else _plan(result, explain)))


def _plan(plan: Plan, explain: bool) -> Iterator[RenderableType]:
    if plan.target:
        yield from _target(plan, plan.target)
    copies = f"{plan.replicas:,} copies, each on " if plan.replicas > 1 else ""
    yield Text.assemble(
        (plain_text(f"{plan.model} serves {counted(plan.users, 'user')} on "), "bold green"),
        (plain_text(copies + devices(plan.devices, plan.hardware, plan.kind)), "bold green"),
        f": {plan.layout}",
    )
    yield Text(
        f"Weights {plan.dtype}, cache {plan.kv_dtype} for {plan.context:,} tokens a user; prompts of "
        f"{plan.prompt_len:,} and outputs of {plan.output_len:,}. Every figure is modelled.",
        style="dim",
    )
    yield _BLANK
    yield rows(_figures(plan))
    yield _BLANK
    yield Text("Assumed for each device", style="bold")
    yield assumption_table(plan.assumptions)
    if explain:
        yield from (_BLANK, Text("Formulas, in bytes, seconds and cycles", style="bold"))
        yield from (Text(str(formula)) for formula in plan.formulas)
    again = [("Map it", plan.map_command), ("Repeat it", plan.command if plan.target else None)]
    if lines := [Text(plain_text(f"{title}: {shlex.join(words)}")) for title, words in again if words]:
        yield from (_BLANK, *lines)
    yield from (Text(f"Note: {plain_text(note)}", style="dim") for note in plan.notes)


def _figures(plan: Plan) -> Iterator[tuple[str, str]]:
    memory = plan.memory
    parts = {
        "weights": memory.weight_bytes,
        "cache": memory.cache_bytes,
        "reserve": memory.reserve_bytes,
        "headroom": memory.headroom_bytes,
    }
    yield (
        "Memory",
        ", ".join(f"{name} {_size(size)}" for name, size in parts.items())
        + f" of {_size(memory.capacity_bytes)} on {memory.scope}"
        + " of a copy" * (plan.replicas > 1),
    )
    own = " (the model's maximum)" * (plan.longest_context == plan.max_context)
    yield "Room for", f"{counted(plan.most_users, 'user')}, or a context of {plan.longest_context:,} tokens{own}"
    burst = f", or {format_seconds(plan.burst_first_token_s)} on average if all the prompts come at once"
    yield "First token", format_seconds(plan.first_token_s) + burst * (plan.users > plan.replicas)
    yield "Each user", f"{number(plan.tokens_per_s)} tokens/s, {format_seconds(plan.ms_per_token / 1000)} a token"
    yield "All users", f"{number(plan.total_tokens_per_s)} tokens/s"
    yield "Limit", plan.limit
    if draft := plan.speculation:
        own = counted(plan.total_devices - plan.replicas * plan.devices, "more device")
        yield "Draft", f"{draft.draft} on {own}: {draft.draft_len} tokens a round, {draft.acceptance:.0%} accepted"
    energy = f"{number((plan.power_w or 0) / 1000)} kW, {number(plan.joules_per_token)} J a token"
    yield "Power", "unknown: give --power" if plan.power_w is None else energy
    cost = f"{dollars(plan.usd_per_hour)} an hour, {dollars(plan.usd_per_million_tokens)} a million output tokens"
    yield "Cost", "unknown: give --price or --usd-per-hour" if plan.usd_per_hour is None else cost


def _target(plan: Plan, target: Target) -> Iterator[RenderableType]:
    asked = f"{counted(plan.users, 'user')} {target.tokens_per_s:,g} tokens/s" + " each" * (plan.users > 1)
    if target.met:
        yield Text(f"The cheapest set-ups that give {asked}", style="bold")
    else:
        yield Text(f"No set-up gives {asked}. The best found is {number(plan.tokens_per_s)}.", style="bold yellow")
    yield PointTable(target.candidates)
    slow = [each.hardware for each in target.candidates if each.tokens_per_s < target.tokens_per_s]
    if slow and target.met:
        yield Text(plain_text(f"Too slow, and shown at their fastest: {', '.join(slow)}."), style="dim")
    yield _BLANK


def _failure(result: PlanFailure) -> Iterator[RenderableType]:
    failure = result.failure
    where = (
        devices(result.devices, result.hardware, result.kind) if result.devices else f"any number of {result.hardware}"
    )
    load = f"{counted(result.users, 'user')} of {result.context:,} tokens"
    yield Text(plain_text(f"{result.model} does not fit on {where}, with {load}"), style="bold red")
    yield from (Text(plain_text(failure.message)), _BLANK)
    yield remedy_list((remedy.args, remedy.description) for remedy in failure.remedies)


def _largest(result: LargestModels) -> Iterator[RenderableType]:
    where = devices(result.devices, result.hardware, result.kind)
    yield Text(plain_text(f"The largest models that fit {where}"), style="bold")
    load = f"{counted(result.users, 'user')} of {result.context:,} tokens"
    yield Text(f"{_size(result.memory_bytes)} after the reserve, with cache for {load}.", style="dim")
    yield _BLANK
    made = table("Weights", "Ceiling", "Built-in models that fit, largest first", text_columns=(0, 2))
    for above, ceiling in zip((None, *result.ceilings), result.ceilings, strict=False):
        names = list(ceiling.builtins)
        if above and above.builtins and set(above.builtins) <= set(names):
            names = [*(name for name in names if name not in above.builtins), f"those of {above.dtype}"]
        size = format_count(ceiling.params) if ceiling.params else "under 10M"
        add_row(made, ceiling.dtype, size, ", ".join(names) or "none")
    yield from (made, _BLANK)
    yield Text(
        "A ceiling is the parameters of a dense model with Llama's proportions that was found to fit.", style="dim"
    )


def _size(size_bytes: int) -> str:
    return format_bytes(size_bytes, binary=False)
