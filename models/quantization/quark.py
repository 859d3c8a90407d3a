"""Read the settings of AMD's Quark."""

from dataclasses import replace

from waferscale.models.config import Config
from waferscale.models.ops import WeightFormat
from waferscale.models.quantization.formats import MICROSCALED, in_blocks, integers
from waferscale.models.quantization.scheme import Scheme, rules_by_format, skip_rule

_BITS = {"fp8_e4m3": 8, "fp8_e5m2": 8, "fp4": 4, "fp6_e2m3": 6, "fp6_e3m2": 6, "int8": 8, "int4": 4, "uint4": 4}
_CALIBRATION = ("is_dynamic", "ch_axis", "round_method", "scale_type", "scale_calculation_mode", "observer_cls")


def read_quark(settings: Config) -> Scheme:
    settings.accept("quant_mode", "export", "algo_config", "kv_cache_post_rope")
    layers = settings.section("layer_quant_config")
    listed = rules_by_format({name: _format(layers.section(name)) for name in map(str, layers.values)})
    usual = _format(settings.section("global_quant_config"))
    return Scheme("quark", usual, (skip_rule(settings), *listed), rules_reach_spared=False)


def quark_kv_type(settings: Config) -> object:
    """Quark declares the KV cache's type as that of the outputs of the K and V projections."""
    settings.accept("kv_cache_quant_config")
    for key in ("kv_cache_quant_config", "layer_quant_config"):
        if stored := settings.section(key).section("*k_proj").section("output_tensors").get("dtype"):
            return stored
    return None


def _format(module: Config) -> WeightFormat | None:
    module.accept("input_tensors", "output_tensors", "target_device")
    if not module.has("weight"):
        return None
    weight = module.section("weight")
    weight.accept(*_CALIBRATION, "max_input_numel", "enable_buffer_reuse")
    name, group = weight.text("dtype", among=_BITS), weight.size("group_size", 0, least=-1)
    stored = integers(_BITS[name], group, symmetric=weight.flag("symmetric", True))
    if name.startswith("fp"):
        scale_bits = 8 if weight.get("scale_format") in ("e8m0", "e4m3") else 32
        stored = WeightFormat(name[:3], stored.bits, scale_bits, group=stored.group)
    match weight.text("qscheme", among=("per_tensor", "per_channel", "per_group", "per_block")):
        case "per_tensor":
            return WeightFormat(stored.name, stored.bits)
        case "per_block":
            return in_blocks(stored, weight, "block_size")
    return next((each for each in MICROSCALED.values() if replace(each, name=stored.name) == stored), stored)
