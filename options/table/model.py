"""The options that change the model and the types that it is stored in."""

from contextlib import suppress
from functools import partial

from waferscale.common.errors import InputError
from waferscale.common.names import choose
from waferscale.options.table.option import MAPPING, PLANNING, Option


def _dtype(names: tuple[str, ...], name: str, flag: str) -> str:
    from waferscale.models.quantization.formats import choose_format

    with suppress(InputError):
        name = choose_format(name).name  # This also knows torch's spellings.
    return choose(name, names, flag)


_model = partial(Option, commands=("inspect", *MAPPING, *PLANNING), saved=True)
_activation_dtype = partial(
    _model,
    "activation_dtype",
    "TYPE",
    "Type of activations and partial sums: fp32, fp16 or bf16.",
    partial(_dtype, ("fp32", "fp16", "bf16")),
    only_for="wafer",
)

ROWS = (
    _model("set", "KEY=VALUE", "Change a field of the config; repeatable.", multiple=True),
    _model(
        "dtype",
        "TYPE",
        "Type of the weights: fp32, fp16, bf16, fp8, int8, int4, mxfp4 or nvfp4. Default: the checkpoint's.",
    ),
    _model(
        "embedding_dtype", "TYPE", "Type of the embedding and the LM head. Default: 16 bits when --dtype is narrower."
    ),
    _model(
        "scales",
        "WHOSE",
        "A quantised model's scales: tensor keeps the checkpoint's (the default), and tile quantises each tile anew.",
        commands=(*MAPPING, *PLANNING),
        only_for="wafer",
    ),
    _model(
        "kv_dtype",
        "TYPE",
        "Type of the KV cache: fp32, fp16, bf16 or fp8. Default: as declared, else 16 bits (fp32 with fp32 weights).",
        partial(_dtype, ("fp32", "fp16", "bf16", "fp8")),
    ),
    _activation_dtype(default="fp32", commands=MAPPING),
    _activation_dtype(default="bf16", commands=PLANNING),
)
