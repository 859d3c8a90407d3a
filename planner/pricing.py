"""Prices, power and utilisation: from the hardware's file and the options, each with where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.flags import flag
from waferscale.common.units import parse_mesh
from waferscale.planner.cost import AS_OF, USD_PER_KWH, YEARS, Pricing
from waferscale.planner.gpu import Gpu
from waferscale.wafer.hardware.file import load_hardware
from waferscale.wafer.hardware.spec import Hardware

_FIELDS = {"usd_per_hour": "usd_per_hour", "price": "price_usd", "power": "power_w"}


@dataclass(frozen=True)
class Assumption:
    """A figure that one device's cost rests on, with its source."""

    option: str
    """The flag that overrides it."""
    value: float | None
    """The value is None if it is not known."""
    source: str


def price_device(device: Hardware | Gpu, options: Mapping[str, Any]) -> tuple[Pricing, tuple[Assumption, ...]]:
    """Price a device from its own figures and the options that were given, whose amounts are already parsed."""
    if "usd_per_hour" in options and "price" in options:
        raise InputError(
            f"Give {device.name} a rent with {flag('usd_per_hour')} or a purchase {flag('price')}, not both."
        )
    rented = "usd_per_hour" in options or (isinstance(device, Gpu) and "price" not in options)
    cost, power = (_figure(device, key, options) for key in ("usd_per_hour" if rented else "price", "power"))

    def setting(key: str, default: float, source: str) -> tuple[float, Assumption]:
        value = options.get(key, default)
        return value, Assumption(flag(key), value, "Set by the option" if key in options else source)

    years, life = setting("years", YEARS, "Written off evenly, with no interest, staff or margin")
    usd_per_kwh, energy = setting("usd_per_kwh", USD_PER_KWH, f"A round figure, as of {AS_OF}")
    utilisation, load = setting("utilisation", 1.0, "Fully loaded at all hours, which is the best case")
    rent, price = (cost.value, None) if rented else (None, cost.value)
    owning = () if rented or price is None else (life, energy)
    return Pricing(rent, price, power.value, years, usd_per_kwh, utilisation), (cost, *owning, power, load)


def _figure(device: Hardware | Gpu, key: str, options: Mapping[str, Any]) -> Assumption:
    if key in options:
        return Assumption(flag(key), options[key], "Set by the option")
    value: float | None = getattr(device, _FIELDS[key], None)
    if value is None:
        return Assumption(flag(key), None, f"Not known for {device.name}")
    source = next(each.text for each in device.sources if each.key == _FIELDS[key])
    if "mesh" in options:
        width, height = parse_mesh(options["mesh"], flag("mesh"))
        share = width * height / load_hardware(options["hw"]).cores
        value, source = share * value, f"{share:.3g} of a whole {device.name}'s, by cores; no such part is sold"
    if changed := [flag(option) for option in ("sram", "clock") if option in options]:
        source += f". Not adjusted for {' or '.join(changed)}"
    return Assumption(flag(key), value, source)
