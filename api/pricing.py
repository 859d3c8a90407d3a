"""Prices, power and utilisation: from the hardware's file and the options, each with where it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from waferscale.api.options import flag
from waferscale.common.errors import InputError
from waferscale.common.names import choose
from waferscale.common.units import parse_mesh, parse_number
from waferscale.planner.cost import AS_OF, USD_PER_KWH, YEARS, Pricing
from waferscale.planner.gpu import Gpu
from waferscale.wafer.hardware.file import load_hardware
from waferscale.wafer.hardware.spec import Hardware

Prices: TypeAlias = str | float | Sequence[str] | Mapping[str, str | float]
"""A number or, to tell several kinds of hardware apart, `h100=2.5`, a list of those, or a mapping."""
PRICE_OPTIONS = ("usd_per_hour", "price", "power")
_FIELDS = {"usd_per_hour": "usd_per_hour", "price": "price_usd", "power": "power_w"}


@dataclass(frozen=True)
class Assumption:
    """Of one device."""

    option: str
    """That overrides it."""
    value: float | None
    """None if it is not known."""
    source: str


def check_names(given: Prices, key: str, names: Sequence[str]) -> dict[str, Any]:
    """The value for each of the hardware's names that has one."""
    if isinstance(given, Mapping):
        given = [f"{name}={value}" for name, value in given.items()]
    values = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        name, _, value = str(each).rpartition("=")
        if not name and len(set(names)) > 1:
            raise InputError(f"{flag(key)}: say which hardware it is for, as in {flag(key)} {names[-1]}={value}.")
        values[choose(name, names, flag(key)) if name else names[0]] = value
    return values


def read_pricing(device: Hardware | Gpu, options: Mapping[str, Any]) -> tuple[Pricing, tuple[Assumption, ...]]:
    if "usd_per_hour" in options and "price" in options:
        raise InputError(f"Give {device.name} a rent with --usd-per-hour or a purchase --price, not both.")
    rented = "usd_per_hour" in options or (isinstance(device, Gpu) and "price" not in options)
    cost, power = (_figure(device, key, options) for key in ("usd_per_hour" if rented else "price", "power"))

    def setting(key: str, default: float, source: str, least: float, most: float) -> tuple[float, Assumption]:
        value = parse_number(options.get(key, default), flag(key), least=least, most=most)
        return value, Assumption(flag(key), value, "Set by the option" if key in options else source)

    years, life = setting("years", YEARS, "Written off evenly, with no interest, staff or margin", 0.01, 100)
    usd_per_kwh, energy = setting("usd_per_kwh", USD_PER_KWH, f"A round figure, as of {AS_OF}", 0, 100)
    utilisation, load = setting("utilisation", 1, "Fully loaded at all hours, which is the best case", 1e-6, 1)
    rent, price = (cost.value, None) if rented else (None, cost.value)
    owning = () if rented or price is None else (life, energy)
    return Pricing(rent, price, power.value, years, usd_per_kwh, utilisation), (cost, *owning, power, load)


def _figure(device: Hardware | Gpu, key: str, options: Mapping[str, Any]) -> Assumption:
    if key in options:
        return Assumption(flag(key), parse_number(str(options[key]).removeprefix("$"), flag(key)), "Set by the option")
    value: float | None = getattr(device, _FIELDS[key], None)
    if value is None:
        return Assumption(flag(key), None, f"Not known for {device.name}")
    source = next(each.text for each in device.sources if each.key == _FIELDS[key])
    if "mesh" in options:
        width, height = parse_mesh(options["mesh"], "--mesh")
        share = width * height / load_hardware(options["hw"]).cores
        value, source = share * value, f"{share:.3g} of a whole {device.name}'s, by cores; no such part is sold"
    if changed := [flag(option) for option in ("sram", "clock") if option in options]:
        source += f". Not adjusted for {' or '.join(changed)}"
    return Assumption(flag(key), value, source)
