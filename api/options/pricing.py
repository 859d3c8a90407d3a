"""The options that price the devices. Those that are repeatable may name the hardware that they are for."""

from functools import partial

from waferscale.api.options.option import PLANNING, Option, number
from waferscale.common.units import parse_number
from waferscale.planner.cost import USD_PER_KWH, YEARS


def _amount(value: object, flag: str) -> float:
    return parse_number(str(value).removeprefix("$"), flag)


_pricing = partial(Option, commands=PLANNING)

ROWS = (
    _pricing(
        "usd_per_hour",
        "[HW=]USD",
        "Rent each device at this rate, power included. Default: a GPU's preset.",
        _amount,
        multiple=True,
    ),
    _pricing(
        "price",
        "[HW=]USD",
        "Buy each device at this price, and pay for its power. Default: a wafer's preset.",
        _amount,
        multiple=True,
    ),
    _pricing("years", "N", "Years over which a purchase is written off.", number(least=0.01, most=100), YEARS),
    _pricing(
        "usd_per_kwh", "USD", "The price of electricity for a device that is bought.", number(most=100), USD_PER_KWH
    ),
    _pricing(
        "power",
        "[HW=]WATTS",
        "Power drawn by each device, busy or idle. Default: the preset's.",
        _amount,
        multiple=True,
    ),
    _pricing("utilisation", "FRACTION", "The fraction of the time with users to serve.", number(least=1e-6, most=1), 1),
)
