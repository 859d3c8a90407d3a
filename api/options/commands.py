"""The options that belong to one command. Its function takes them as named arguments, and parses them itself."""

from functools import partial

from waferscale.api.options.option import MAPPING, Option

_run, _map, _compare, _sweep = (partial(Option, commands=(command,)) for command in ("run", "map", "compare", "sweep"))
_planned = partial(Option, commands=("plan", "sweep"))

ROWS = (
    _run("prompt", "TEXT", "The text to continue; repeat it for a batch.", multiple=True),
    _run("prompt_file", "FILE", "A prompt in a text file; repeatable.", multiple=True),
    _run("prompt_ids", "1,2,...", "A prompt as token ids; repeatable.", multiple=True),
    _run("chat", None, "Put each prompt in the checkpoint's chat template."),
    _run("tokens", "N", "The most tokens to generate. Default: 32; 120 for the built-in model."),
    _run("ignore_eos", None, "Go on past the end of the text."),
    _run("temperature", "T", "Sample at this temperature. Default: 0, the likeliest token."),
    _run("top_p", "P", "Sample among the likeliest tokens that make up this share."),
    _run("random_weights", None, "Use seeded random weights, and download none."),
    _run("verify", None, "Compare the logits with a plain NumPy forward pass."),
    _run("wipe_core", "X,Y[,WAFER]", "Zero one core's SRAM after the weights are loaded."),
    _run("spill", "DIR", "Back the emulated SRAM with a temporary file in this folder."),
    _map("phase", "NAME", "decode (the default): one step. prefill: a prompt of --context tokens."),
    _map("position", "P", "Tokens in the KV cache before the decode step. Default: the context less one."),
    _map("simulate", None, "Replay the communication wavelet by wavelet, beside the model's figure."),
    Option("core", "X,Y[,WAFER]", "Show one core's memory map.", commands=MAPPING),
    Option("program", None, "List the Program's steps.", commands=MAPPING),
    _planned("replicas", "N", "Replicas of the model, among which the users are divided. Default: 1."),
    _planned(
        "min_speed", "TOKENS/S", "Find the cheapest deployment this fast for each user, on --hw or wse3 and GPUs."
    ),
    _compare("speedup", "RATIO", "The speed-up to put a price on. Default: 2.5."),
    _sweep(
        "vary", "OPTION=A,B", "An axis: model, any option here, or a key of a hardware file. Repeatable.", multiple=True
    ),
    _sweep("out", "FILE", "A .csv or .jsonl file, resumed if it exists. Default: print CSV.", alias="o"),
    _sweep("jobs", "N", "Processes on this machine. Default: one a core."),
    _sweep("scheduler", "ADDRESS", "Use this Dask cluster."),
)
