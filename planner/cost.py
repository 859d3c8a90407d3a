"""Dollars and joules, by one formula for wafers and GPUs."""

from dataclasses import dataclass

from waferscale.planner.explain import Formula, formula

AS_OF = "2025"
"""When the default prices were chosen."""
YEARS = 3.0
USD_PER_KWH = 0.10
_HOURS_A_YEAR = 8760


@dataclass(frozen=True)
class Pricing:
    """What one device costs. It is rented if it has a rent, and otherwise bought. None is unknown."""

    rent_usd_per_hour: float | None
    price_usd: float | None
    power_w: float | None
    years: float = YEARS
    usd_per_kwh: float = USD_PER_KWH
    utilisation: float = 1.0
    """The share of the time with users to serve. An idle device costs and draws the same."""

    @property
    def usd_per_hour(self) -> float | None:
        if self.rent_usd_per_hour is not None or self.price_usd is None:
            return self.rent_usd_per_hour
        return self.price_usd / (self.years * _HOURS_A_YEAR) + (self.power_w or 0) / 1000 * self.usd_per_kwh

    def price_at(self, usd_per_hour: float) -> float:
        """Give the purchase price at which a device costs this much an hour, electricity included."""
        return (usd_per_hour - (self.power_w or 0) / 1000 * self.usd_per_kwh) * self.years * _HOURS_A_YEAR


@dataclass(frozen=True)
class Bill:
    """The power and cost of a deployment. The work on prompts is charged to the output tokens."""

    power_w: float | None
    usd_per_hour: float | None
    joules_per_token: float | None
    usd_per_million_tokens: float | None
    formulas: tuple[Formula, ...]


def bill(pricing: Pricing, devices: int, total_tokens_per_s: float) -> Bill:
    known = {"devices": devices, "all_users": total_tokens_per_s, "utilisation": pricing.utilisation}
    sold, formulas = total_tokens_per_s * pricing.utilisation, []
    power_w = usd_per_hour = joules = usd = None
    if pricing.power_w is not None:
        power_w = devices * pricing.power_w
        joules, known["watts"] = power_w / sold, pricing.power_w
        formulas.append(formula("energy", "devices * watts / (all_users * utilisation)", known, joules, "J a token"))
    if (hourly := pricing.usd_per_hour) is not None:
        if pricing.rent_usd_per_hour is None and pricing.price_usd is not None:
            known |= {"price": pricing.price_usd, "years": pricing.years, "usd_per_kwh": pricing.usd_per_kwh}
            owned = f"price / (years * {_HOURS_A_YEAR})"
            if "watts" in known:
                owned += " + watts / 1000 * usd_per_kwh"
            formulas.append(formula("hourly", owned, known, hourly, "USD a device"))
        usd_per_hour = devices * hourly
        usd, known["hourly"] = 1e6 * usd_per_hour / (3600 * sold), hourly
        expression = "1e6 * devices * hourly / (3600 * all_users * utilisation)"
        formulas.append(formula("cost", expression, known, usd, "USD a million tokens"))
    return Bill(power_w, usd_per_hour, joules, usd, tuple(formulas))


@dataclass(frozen=True)
class RequestCost:
    """A request's cost, and the prices of input and output tokens that add up to it. None is unknown."""

    usd_per_request: float | None = None
    usd_per_million_input_tokens: float | None = None
    """This is a mean over all input tokens, whether cached or not."""
    usd_per_million_output_tokens: float | None = None


def request_cost(
    usd_per_request: float | None, prompt_share: float, prompt_len: float, output_len: float
) -> RequestCost:
    """Charge the input tokens with `prompt_share`, their part of the busy time, and the output with the rest."""
    if usd_per_request is None:
        return RequestCost()
    shares = prompt_share / prompt_len, (1 - prompt_share) / output_len
    return RequestCost(usd_per_request, *(1e6 * usd_per_request * share for share in shares))
