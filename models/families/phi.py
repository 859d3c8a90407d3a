"""Microsoft's Phi."""

from waferscale.models.families.blocks import Stack, family
from waferscale.models.families.llama import llama_layers


@family("phi3")
def phi3(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    llama_layers(m, [m.optional_window()] * m.depth, kv_heads=m.kv_heads(optional=True))
