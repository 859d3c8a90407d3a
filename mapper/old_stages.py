"""Open the stages of a format 1 mapping on today's operators, always with the same rectangles.

That release mapped several operators with a stand-in, or with less than they need to execute.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

from waferscale.common.errors import InputError
from waferscale.mapper.diagnose import NoFit
from waferscale.mapper.problem import MappingProblem
from waferscale.mapper.saved import read_stages
from waferscale.mapper.saved_file import SavedMapping
from waferscale.mapper.stand_ins import REPLACED, with_stand_ins
from waferscale.models.ops import Attention, Experts, Op
from waferscale.models.spec import ModelSpec

_EXECUTED_THEN = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gpt_oss")
_ADDED = ("project_in", "project_out", "latent_input")
"""These operators were part of a neighbour."""
_WERE_STAND_INS = ("layer_embedding", "latent_projection")


def upgrade(saved: SavedMapping, problem: MappingProblem) -> SavedMapping:
    """Use the real operators where they fit, or else the stand-ins. `problem` is the one that the file describes.

    If even then a core lacks room, the mapping gets cores with that much more SRAM, and a warning that says so.
    """
    if problem.spec.family in _EXECUTED_THEN:
        return saved
    try:
        stages: Any = deepcopy(saved.stages)
        _rescale(problem.spec, stages)
        _add_operators(problem.spec, stages)
        replaced = {op.name for op in problem.spec.ops if isinstance(op, REPLACED)}
        split = any(entry["name"] in replaced for stage in stages for entry in _pieces(stage))
    except (TypeError, KeyError, ValueError, IndexError, ZeroDivisionError, StopIteration):
        return saved  # The stages are malformed, and reading them says how.
    saved = replace(saved, stages=stages)
    if replaced and (split or _needed_bytes(saved, problem)):
        saved, problem = replace(saved, stand_ins=True), replace(problem, spec=with_stand_ins(problem.spec))
    if needed := _needed_bytes(saved, problem):
        warning = (
            f"{saved.where} was made by an earlier release, and its fullest cores now need {needed:,} B of SRAM "
            f"where they have {saved.hardware.sram_bytes:,} B. It is shown as if every core had that much. "
            "Map the model again for a mapping that fits."
        )
        return replace(saved, hardware=replace(saved.hardware, sram_bytes=needed), warnings=(warning,))
    return saved


def _needed_bytes(saved: SavedMapping, problem: MappingProblem) -> int:
    """Give the SRAM that the fullest core needs, if that is more than it has, and else 0."""
    needed = 0
    while True:
        try:
            hardware = replace(problem.hardware, sram_bytes=needed or problem.hardware.sram_bytes)
            read_stages(replace(problem, hardware=hardware), saved.stages, saved.where)
        except NoFit as error:
            needed = error.failure.needed_bytes
        except InputError:
            return 0  # Opening the mapping reports it.
        else:
            return needed


def _pieces(stage: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return (entry for entry in stage["operators"] if isinstance(entry, dict))


def _rescale(spec: ModelSpec, stages: Any) -> None:
    """Split the operators whose axes have changed in the same proportions as before."""
    for op in filter(lambda op: _has_new_axes(op, spec), spec.ops):
        pieces = [entry for stage in stages for entry in _pieces(stage) if entry["name"] == op.name]
        pieces = [entry for entry in pieces if "inner" in entry]
        outer, inner = op.shard_axes()
        key, size = ("outer", outer) if outer > inner and not isinstance(op, Experts) else ("inner", inner)
        before = max((entry["inner"][1] for entry in pieces), default=1)
        for entry in pieces:
            entry[key] = [-(-end * size // before) for end in entry.pop("inner")]
        for stage in stages:
            stage["operators"] = [e for e in stage["operators"] if e not in pieces or e[key][0] < e[key][1]]


def _has_new_axes(op: Op, spec: ModelSpec) -> bool:
    if isinstance(op, Attention):
        return op.shares_kv is not None
    return op.name.endswith(_WERE_STAND_INS) or (isinstance(op, Experts) and op.hidden != spec.hidden)


def _add_operators(spec: ModelSpec, stages: Any) -> None:
    """Put each added operator just before the first piece of the operator that follows it."""
    for op, following in zip(spec.ops, spec.ops[1:], strict=False):
        if op.name.endswith(_ADDED):
            entries, place = next(
                (stage["operators"], place)
                for stage in stages
                for place, entry in enumerate(stage["operators"])
                if (entry["name"] if isinstance(entry, dict) else entry) == following.name
            )
            entries.insert(place, op.name)
