"""The weight types that `--dtype` names, and those that a config's `quantization_config` describes."""

from dataclasses import dataclass, replace

from waferscale.common.errors import InputError
from waferscale.common.flags import flag
from waferscale.common.format import excerpt
from waferscale.common.names import choose
from waferscale.models.config import Config
from waferscale.models.ops import Embed, Experts, LMHead, Op, Router, WeightFormat
from waferscale.models.quantization.module_names import ModuleSet, module_names

FORMATS: dict[str, WeightFormat] = {
    stored.name: stored
    for stored in (
        WeightFormat("fp32", 32),
        WeightFormat("fp16", 16),
        WeightFormat("bf16", 16),
        WeightFormat("fp8", 8),
        WeightFormat("int8", 8, scale_bits=16),
        WeightFormat("int4", 4, scale_bits=16, group=128),
        WeightFormat("mxfp4", 4, scale_bits=8, group=32),
        WeightFormat("nvfp4", 4, scale_bits=8, group=16),
    )
}

_TORCH_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_NVFP4 = FORMATS["nvfp4"]
_MODELOPT = {
    "FP8": FORMATS["fp8"],
    "FP8_PER_CHANNEL_PER_TOKEN": WeightFormat("fp8", 8, scale_bits=32),
    "FP8_PB_WO": WeightFormat("fp8", 8, scale_bits=32, group=128, block=128),
    "NVFP4": _NVFP4,
    "MXFP4": FORMATS["mxfp4"],
}
_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "llm_int8_skip_modules")


@dataclass(frozen=True)
class Quantization:
    method: str
    groups: tuple[tuple[ModuleSet | None, WeightFormat], ...]
    """The first group whose targets hold a matrix gives its format. None stands for every linear layer."""
    ignored: ModuleSet
    head: bool


def choose_format(name: str, option: str = "dtype") -> WeightFormat:
    """The format that `--dtype` names. Torch's spellings, such as `bfloat16`, work too."""
    return FORMATS[choose(_TORCH_NAMES.get(str(name).strip().lower(), name), FORMATS, flag(option))]


def half_format(config: Config) -> WeightFormat:
    """The config's 16-bit type, else fp16."""
    return FORMATS["bf16" if config.get("dtype") in ("bfloat16", "torch.bfloat16", "bf16") else "fp16"]


def read_quantization(settings: Config) -> Quantization:
    method = settings.text("quant_method", _unnamed_method(settings)).lower()
    ignored = [name for key in _IGNORE_KEYS for name in settings.texts(key)]
    ignored += [f"re:{rule[2:]}" for rule in map(str, settings.section("dynamic").values) if rule.startswith("-:")]
    groups = _config_groups(settings) if method == "compressed-tensors" else ((None, _method_format(method, settings)),)
    return Quantization(method, groups, ModuleSet(ignored), settings.flag("lm_head"))


def quantise(ops: list[Op], scheme: Quantization) -> tuple[list[Op], str]:
    """Give the operators with each matrix in its quantised type, and that storage in words."""
    experts_only = scheme.method == "mxfp4" and any(isinstance(op, Experts) for op in ops)
    result = []
    for op in ops:
        if op.matrices() and _quantisable(op) and (isinstance(op, Experts) or not experts_only):
            formats = {each.role: _matrix_format(op, module_names(op, each.role), scheme) for each in op.matrices()}
            usual = formats[max(op.matrices(), key=lambda each: each.size).role]
            op = replace(op, matrix_format=usual, formats=tuple(pair for pair in formats.items() if pair[1] != usual))
        result.append(op)
    used = dict.fromkeys(op.format_of(each.role) for op in result for each in op.matrices())
    label = " and ".join(_describe(each, scheme.method, experts_only) for each in used if each != ops[0].vector_format)
    return result, label or ops[0].matrix_format.name


def _quantisable(op: Op) -> bool:
    """Quantisers leave lookup tables and routers alone."""
    return op.owner == op.name and not isinstance(op, Embed | Router)


def _matrix_format(op: Op, names: list[str], scheme: Quantization) -> WeightFormat:
    if not scheme.ignored.holds(names):
        for targets, stored in scheme.groups:
            if targets.holds(names) if targets else scheme.head or not isinstance(op, LMHead):
                return stored
    return op.matrix_format


def _describe(stored: WeightFormat, method: str, experts_only: bool) -> str:
    details = [method] if method != stored.name else []
    if stored.block > 1:
        details.append(f"blocks of {stored.block}x{stored.group}")
    elif stored.scale_bits:
        details.append(f"groups of {stored.group}" if stored.group else "one scale a row")
    if experts_only:
        details.append("experts only")
    return f"{stored.name} ({', '.join(details)})" if details else stored.name


def _unnamed_method(settings: Config) -> str | None:
    """Some exporters write no quant_method."""
    signs = {"quant_algo": "modelopt", "load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
    return next((method for key, method in signs.items() if settings.has(key)), None)


def _method_format(method: str, settings: Config) -> WeightFormat:
    match method:
        case "gptq" | "auto-round":
            return _integers(settings, "bits", symmetric=settings.flag("sym", True), default_group=128)
        case "awq":
            return _integers(settings, "bits", symmetric=not settings.flag("zero_point", True), default_group=128)
        case "fp8" if settings.has("weight_block_size"):
            scale_bits = 8 if settings.get("scale_fmt") == "ue8m0" else 32
            return _in_blocks(WeightFormat("fp8", 8, scale_bits), settings, "weight_block_size")
        case "fp8" | "mxfp4":
            return FORMATS[method]
        case "fbgemm_fp8":
            return WeightFormat("fp8", 8, scale_bits=32)
        case "bitsandbytes" if settings.flag("load_in_4bit"):
            name = settings.text("bnb_4bit_quant_type", "fp4", among=("fp4", "nf4"))
            return WeightFormat(name, 4, 8 if settings.flag("bnb_4bit_use_double_quant") else 32, group=64)
        case "bitsandbytes" | "eetq":
            return WeightFormat("int8", 8, scale_bits=32 if method == "bitsandbytes" else 16)
        case "modelopt":
            return _MODELOPT[settings.text("quant_algo", among=_MODELOPT)]
    raise InputError(
        f"the config's quant_method {excerpt(method)} is not supported. Pass --dtype to choose the weights' type."
    )


def _integers(settings: Config, bits_key: str, *, symmetric: bool, default_group: int) -> WeightFormat:
    bits = settings.size(bits_key, most=16)
    group = max(settings.size("group_size", default_group, least=-1), 0)
    return WeightFormat(f"int{bits}", bits, scale_bits=16, zero_bits=0 if symmetric else bits, group=group)


def _in_blocks(stored: WeightFormat, settings: Config, key: str) -> WeightFormat:
    sides = settings.integers(key)
    if len(sides) != 2 or min(sides) < 1:
        raise settings.wrong(key, "two sizes, such as [128, 128]")
    return replace(stored, block=sides[0], group=sides[1])


def _config_groups(settings: Config) -> tuple[tuple[ModuleSet | None, WeightFormat], ...]:
    listed = settings.section("config_groups")
    groups = []
    for group in (listed.section(str(name)) for name in listed.values):
        if group.has("weights"):
            targets = group.texts("targets")
            modules = None if not targets or "Linear" in targets else ModuleSet(targets)
            groups.append((modules, _compressed_format(group.section("weights"))))
    return tuple(sorted(groups, key=lambda group: group[0] is None))


def _compressed_format(weights: Config) -> WeightFormat:
    stored = _integers(weights, "num_bits", symmetric=weights.flag("symmetric", True), default_group=0)
    if weights.text("type", "int", among=("int", "float")) == "float":
        stored = replace(stored, name=f"fp{stored.bits}")
        if stored.bits == 4 and stored.group in (16, 32):
            return _NVFP4 if stored.group == 16 else FORMATS["mxfp4"]
    match weights.text("strategy", "channel"):
        case "block":
            return _in_blocks(stored, weights, "block_structure")
        case "tensor":
            return WeightFormat(stored.name, stored.bits)
    return stored
