"""Prices, power and utilisation: from the hardware's file and the options, each with where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.flags import flag
from waferscale.planner.cost import AS_OF, USD_PER_KWH, YEARS, Pricing
from waferscale.planner.gpu import Gpu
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
    if changed := [name for figure, name in device.unpriced if figure == _FIELDS[key]]:
        source += f". Not adjusted for the change of {' or '.join(changed)}"
    return Assumption(flag(key), value, source)


def pricing_warnings(device: Hardware | Gpu, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Warn where the hardware has been changed, and its price or power has not."""
    given = {_FIELDS[key] for key in options.keys() & _FIELDS.keys()}
    given |= {"price_usd", "usd_per_hour"} if given - {"power_w"} else set()
    ignored = [pair for pair in device.unpriced if pair[0] not in given and getattr(device, pair[0]) is not None]
    if not ignored:
        return ()
    figures = dict.fromkeys("energy" if figure == "power_w" else "cost" for figure, _ in ignored)
    changed = dict.fromkeys(key for _, key in ignored)
    return (
        f"The figures for {' and '.join(figures)} ignore the change of {' and '.join(changed)} on {device.name}. "
        f"Give your own with {flag('price')} and {flag('power')}.",
    )
