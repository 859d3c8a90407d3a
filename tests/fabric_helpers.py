"""A small wafer for the tests of the fabric."""

from waferscale.wafer.hardware.spec import Hardware

MESH = Hardware(
    name="test",
    width=8,
    height=8,
    clock_hz=1e9,
    sram_bytes=49152,
    code_reserve_bytes=4096,
    sram_read_bytes_per_cycle=16,
    fmac_16=4,
    fmac_mixed=2,
    fmac_32=1,
    link_bytes_per_s=1e11,
    link_latency_s=1e-6,
)
