"""Rotary position frequencies, as transformers computes them."""

import math
from dataclasses import replace
from functools import lru_cache

from waferscale.common.format import excerpt
from waferscale.models.config import MAX_POSITIONS, Config
from waferscale.models.ops import Rope


class UnsupportedRope(Exception):
    """A valid setting that one fixed table of frequencies cannot express."""


@lru_cache
def plain_rope(head_dim: int, theta: float = 10_000.0) -> Rope:
    return Rope(tuple(theta ** (-2 * pair / head_dim) for pair in range(-(-head_dim // 2))))


def read_rope(
    config: Config, head_dim: int, default_theta: float, partial: float | None = None, layer_type: str | None = None
) -> Rope:
    """Read either spelling: `rope_theta` with `rope_scaling`, or `rope_parameters`.

    `partial` is the default `partial_rotary_factor`, in a family that has one. `layer_type` picks that type's settings.
    """
    settings = _settings(config, layer_type)

    def number(key: str, default: float, least: float) -> float:
        return (settings if settings.has(key) else config).number(key, default, least=least)

    def trained_length() -> int:
        key = "original_max_position_embeddings"
        source = config if config.has(key) else settings
        return source.size(key, config.size_or_none("max_position_embeddings", most=MAX_POSITIONS), most=MAX_POSITIONS)

    def stretch() -> float:
        length = trained_length()
        return settings.number("factor", config.size("max_position_embeddings", length, most=MAX_POSITIONS) / length)

    kind = settings.text("rope_type", settings.text("type", "default"))
    theta, fraction = number("rope_theta", default_theta, 1.001), number("partial_rotary_factor", partial or 1.0, 0)
    turned = int(head_dim * fraction)
    if kind == "proportional" and fraction <= 1:
        # The pairs lie as in a whole head, but only the fastest of them turn.
        whole = plain_rope(head_dim, theta).frequencies
        return Rope(tuple(f / settings.number("factor", 1.0) if i < turned // 2 else 0.0 for i, f in enumerate(whole)))
    if not 0 < turned + turned % 2 <= head_dim or (partial is None and turned != head_dim):
        raise UnsupportedRope("its family does not define RoPE on that part of each head")
    frequencies = plain_rope(turned, theta).frequencies
    if settings.has("short_factor"):  # Phi-3's configs have called LongRoPE su and yarn too.
        return _longrope(settings, frequencies, trained_length(), stretch())
    match kind:
        case "default":
            return Rope(frequencies)
        case "linear":
            return _stretch(frequencies, settings.number("factor"), [1.0] * len(frequencies))
        case "llama3":
            return _llama3(settings, frequencies, trained_length())
        case "yarn":
            return _yarn(settings, frequencies, theta, trained_length(), stretch())
    raise UnsupportedRope(
        f"its RoPE scaling is {excerpt(kind)}, and only default, linear, llama3, yarn, longrope and proportional "
        "are executed"
    )


def softmax_gain(config: Config) -> float:
    """Give the factor by which MLA also scales its scores when RoPE is stretched, as YaRN's temperature."""
    settings = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if settings.text("rope_type", settings.text("type", "default")) == "default":
        return 1.0
    weight = settings.number("mscale_all_dim", 0, least=0)
    return (1 + 0.1 * weight * math.log(max(settings.number("factor", 1.0), 1))) ** 2


def _settings(config: Config, layer_type: str | None) -> Config:
    """Where layers differ, the settings are listed by type of layer, or else are those of full attention alone."""
    settings = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if any(isinstance(value, dict) for value in settings.values.values()):
        if layer_type is None:
            raise UnsupportedRope("its RoPE settings vary by type of layer")
        return settings.section(layer_type)
    if layer_type is None:
        return settings
    own = config.section("rope_parameters").section(layer_type)
    return replace(settings, values={**own.values, **settings.values}) if layer_type == "full_attention" else own


def _longrope(settings: Config, frequencies: tuple[float, ...], length: int, factor: float) -> Rope:
    def slowed(key: str) -> tuple[float, ...]:
        listed = settings.get(key)
        if not isinstance(listed, list) or len(listed) != len(frequencies):
            raise UnsupportedRope(f"its {key} is not a list of {len(frequencies)} numbers, one for each RoPE pair")
        factors = (replace(settings, values={key: each}).number(key) for each in listed)
        return tuple(f / each for f, each in zip(frequencies, factors, strict=True))

    scale = settings.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(length, 2))))
    return Rope(slowed("short_factor"), scale, long=(length, slowed("long_factor")))


def _stretch(frequencies: tuple[float, ...], factor: float, shares: list[float], scale: float = 1.0) -> Rope:
    """Blend each frequency with itself slowed by `factor`. A share of 0 or less keeps it; 1 or more slows it fully."""
    clamped = (min(max(share, 0.0), 1.0) for share in shares)
    return Rope(tuple(f * (1 - share + share / factor) for f, share in zip(frequencies, clamped, strict=True)), scale)


def _llama3(settings: Config, frequencies: tuple[float, ...], length: int) -> Rope:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high < low:
        raise settings.wrong("high_freq_factor", "at least low_freq_factor")
    turns = [length * frequency / math.tau for frequency in frequencies]
    shares = [(high - n) / (high - low) if high > low else float(n < low) for n in turns]
    return _stretch(frequencies, settings.number("factor"), shares)


def _yarn(settings: Config, frequencies: tuple[float, ...], theta: float, length: int, factor: float) -> Rope:
    pairs = len(frequencies)

    def pair_that_turns(key: str, default: float) -> float:
        turns = settings.number(key, 0, least=0) or default
        return pairs * (math.log(length / math.tau) - math.log(turns)) / math.log(theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    shares = [(pair - first) / (last - first or 0.001) for pair in range(pairs)]
    above, below = settings.number("mscale", 0, least=0), settings.number("mscale_all_dim", 0, least=0)
    scale = settings.number("attention_factor", gain(above) / gain(below) if above and below else gain(1))
    return _stretch(frequencies, factor, shares, scale)
