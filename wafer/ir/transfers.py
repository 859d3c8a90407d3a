"""The messages of a `Transfer`: which core sends which slice of an activation to which core of the next stage."""

from dataclasses import dataclass

import numpy as np

from waferscale.wafer.ir.memory import Ints, TokenSharding, cdiv
from waferscale.wafer.ir.program import Region, Transfer


@dataclass(frozen=True)
class End:
    """One end of every message: the core, and the first token slot and element there."""

    row: Ints
    column: Ints
    slot: Ints
    offset: Ints


@dataclass(frozen=True)
class Messages:
    """Message i carries `elements[i]` elements of each of `tokens[i]` token slots. Padding arrives as zero, unsent.

    It takes the XY route. To another wafer it runs along its mesh row to the nearer edge, crosses, and comes in along
    the target's mesh row from the edge nearer to the target. With `fan_out`, the routers of the target's row copy it
    to the whole row, both ways from the target.
    """

    source: End
    target: End
    tokens: Ints
    elements: Ints
    fan_out: bool


def messages(step: Transfer, here: Region, there: Region, tokens: int) -> Messages:
    source_row, source_offset, target_row, target_offset, elements = _slices(step, here, there)
    if step.source.token_sharding and step.target.token_sharding:
        source_column, source_slot, target_column, target_slot, counts = _groups(
            step.source.token_sharding, step.target.token_sharding, tokens
        )
        piece, group = np.divmod(np.arange(len(elements) * len(counts)), len(counts))
        return Messages(
            End(source_row[piece], source_column[group], source_slot[group], source_offset[piece]),
            End(target_row[piece], target_column[group], target_slot[group], target_offset[piece]),
            counts[group],
            elements[piece],
            fan_out=False,
        )
    source_column, target_column = _columns(step, here, there, source_row, target_row)
    zero = np.zeros_like(elements)
    return Messages(
        End(source_row, source_column, zero, source_offset),
        End(target_row, target_column, zero, target_offset),
        zero + tokens,
        elements,
        fan_out=True,
    )


def _slices(step: Transfer, here: Region, there: Region) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """The runs of features that share a source row and a target row."""
    if step.features is None:
        rows = np.arange(there.rows)
        return rows * here.rows // there.rows, 0 * rows, rows, 0 * rows, 0 * rows + step.source.width
    size, new_size = cdiv(step.features, here.rows), cdiv(step.features, there.rows)
    starts = np.union1d(np.arange(0, step.features, size), np.arange(0, step.features, new_size))
    return starts // size, starts % size, starts // new_size, starts % new_size, np.diff(starts, append=step.features)


def _groups(source: TokenSharding, target: TokenSharding, tokens: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """The runs of tokens that share a source column and a target column."""
    firsts = [spread.first_block(np.arange(spread.cores)) * spread.block for spread in (source, target)]
    starts = np.union1d(*firsts)
    starts = starts[starts < tokens]
    sender, receiver = source.home(starts // source.block), target.home(starts // target.block)
    return sender, starts - firsts[0][sender], receiver, starts - firsts[1][receiver], np.diff(starts, append=tokens)


def _columns(step: Transfer, here: Region, there: Region, source_row: Ints, target_row: Ints) -> tuple[Ints, Ints]:
    """Any core with a copy could send it. Facing cores are nearest, but a diagonal never shares a link."""
    if step.roots_of:
        sender = np.full_like(source_row, step.roots_of.roots[0])
    elif step.diagonal:
        sender = _diagonal(here, source_row)
    else:
        _, towards = here.local(*there.on_mesh(target_row, 0 * target_row + there.columns // 2))
        sender = np.clip(towards, 0, here.columns - 1)
    if step.diagonal and not (there.transposed and here.wafer == there.wafer):
        return sender, _diagonal(there, target_row)
    _, nearest = there.local(*here.on_mesh(source_row, sender))
    return sender, np.clip(nearest, 0, there.columns - 1)


def _diagonal(region: Region, row: Ints) -> Ints:
    """A column for each row, as few to a column as can be, and all as near the middle as can be."""
    band = min(region.rows, region.columns)
    return (region.columns - band) // 2 + row * band // region.rows
