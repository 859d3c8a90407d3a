"""Show a student's mesh program in the terminal."""

from rich.console import Group, RenderableType

from waferscale.api.mesh_results import MeshResult
from waferscale.report.text import BLANK, line, rows, table


def render(result: MeshResult) -> RenderableType:
    (stage,), traffic = result.stages, result.traffic
    body = ((step.operator, f"{step.cycles:,.0f}", line(step.description, "dim")) for step in result.program)
    uses = f"code {result.code_reserve_bytes:,}, matrices {stage.weight_bytes:,}, vectors {stage.buffer_bytes:,}"
    sent = [f"{traffic.basis}: {traffic.bytes:,} B sent, {traffic.byte_hops:,} byte-hops"]
    for link in traffic.hottest[:1]:
        sent.append(f"hottest link: {link.bytes:,} B from core {link.x},{link.y} towards {link.direction}")
    limit = f", limited by {result.limit}" if result.cycles > 0 else ""
    facts = {
        "SRAM": [f"{stage.used_bytes:,} of {result.sram_bytes:,} B a core: {uses}"],
        "Traffic": sent,
        "Timing": [f"modelled: {result.cycles:,.0f} cycles{limit}"],
    }
    title = line(f"A program on {stage.width}x{stage.height} {result.hardware} cores", "bold")
    return Group(title, table(["Step", ">Cycles", "On every core"], body), BLANK, rows(facts.items()))
