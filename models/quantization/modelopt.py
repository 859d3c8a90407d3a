"""Read the settings of NVIDIA's ModelOpt, from `hf_quant_config.json` or from their copy in the config."""

from dataclasses import replace

from waferscale.models.config import Config
from waferscale.models.ops import WeightFormat
from waferscale.models.quantization.formats import FORMATS, FP8_BY_ROW, MXFP8
from waferscale.models.quantization.scheme import Scheme, rules_by_format, skip_rule

_MIXED = "MIXED_PRECISION"
_ALGORITHMS: dict[str, WeightFormat] = {
    "FP8": FORMATS["fp8"],
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_ROW,
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), replace(FP8_BY_ROW, group=128, block=128)),
    "MXFP8": MXFP8,
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), FORMATS["nvfp4"]),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"), FORMATS["mxfp4"]),
    **dict.fromkeys(("W4A16", "W4A16_AWQ", "W4A8_AWQ"), FORMATS["int4"]),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), FORMATS["int8"]),
}


def read_modelopt(settings: Config, original: WeightFormat | None = None) -> Scheme:
    """What ModelOpt leaves alone keeps its `original` type, where it started from a quantised checkpoint."""
    # These say in other words what `quant_algo` and `quantized_layers` say.
    settings.accept("config_groups", "moe_quant_algo", "pre_quant_scale")
    skip = skip_rule(settings)
    if "quant_algo" in settings.values and not settings.has("quant_algo"):  # Only the KV cache is quantised.
        return Scheme("modelopt", None)
    if settings.text("quant_algo", among=(*_ALGORITHMS, _MIXED)) != _MIXED:
        rules = (replace(skip, stored=original),)
        return Scheme("modelopt", _format(settings), rules, rules_reach_spared=False)
    settings.accept("group_size")
    layers = settings.section("quantized_layers")
    if not layers.values:
        raise settings.wrong("quantized_layers", "a table with the type of each quantised module")
    listed = rules_by_format({name: _format(layers.section(name)) for name in map(str, layers.values)})
    return Scheme("modelopt", original, listed if original else (skip, *listed))


def _format(settings: Config) -> WeightFormat:
    stored = _ALGORITHMS[settings.text("quant_algo", among=_ALGORITHMS)]
    group = settings.size("group_size", stored.group, least=-1)
    return replace(
        stored,
        group=max(group, 0) if stored.group else 0,
        zero_bits=stored.bits if settings.flag("has_zero_point") else 0,
    )
