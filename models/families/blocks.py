"""The building blocks that families are written in. Each reads its usual config keys and appends operators."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from waferscale.common.format import excerpt
from waferscale.common.limits import MAX_EXPERTS, MAX_LAYERS
from waferscale.models.config import MAX_HEAD_DIM, MAX_POSITIONS, Config
from waferscale.models.ops import (
    MLP,
    Attention,
    Embed,
    Experts,
    LMHead,
    Nonlinearity,
    Norm,
    Op,
    Rope,
    Router,
    WeightFormat,
)
from waferscale.models.ops.spelling import LLAMA_MODULES, SEPARATE_EXPERTS, Names, Spelling, either, stacked_experts
from waferscale.models.rope import UnsupportedRope, plain_rope, read_rope

FULL, SLIDING = "full_attention", "sliding_attention"

BEFORE_NORM: dict[str, Any] = {"writes": "y", "adds": False}
"""The fields of an operator whose output goes through `Stack.post_norm`."""

_ACTIVATIONS: dict[str, Nonlinearity] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "relu": "relu",
    "relu2": "relu2",
}
_EXPERTS = either(SEPARATE_EXPERTS, stacked_experts())

Reader = Callable[["Stack"], None]
FAMILIES: dict[str, Reader] = {}
"""The function of each `model_type`, less any `_text` at its end."""


def family(*model_types: str) -> Callable[[Reader], Reader]:
    """Register a function that builds these types of model. Its numerics and defaults are those of transformers."""

    def register(reader: Reader) -> Reader:
        FAMILIES.update(dict.fromkeys(model_types, reader))
        return reader

    return register


class Stack:
    """A model under construction. Keyword arguments of a block are fields of its operator, and beat the config.

    Every block also takes `at`, its module in the family's checkpoints, and `names`, the places of its tensors there.
    """

    def __init__(self, config: Config, matrix_format: WeightFormat, vector_format: WeightFormat) -> None:
        self.config = config
        self.hidden = config.size("hidden_size")
        self.ops: list[Op] = []
        self.obstacles: list[str] = []
        """Why this config cannot be executed although its family can."""
        self._common = {"hidden": self.hidden, "matrix_format": matrix_format, "vector_format": vector_format}
        self._layer: int | None = None
        self._layer_module = ""
        self._norm: dict[str, Any] = {}

    @cached_property
    def depth(self) -> int:
        return self.config.size("num_hidden_layers", most=MAX_LAYERS)

    def assume(self, **defaults: Any) -> None:
        """Fill in keys that the family's published configs leave out."""
        missing = {key: value for key, value in defaults.items() if not self.config.has(key)}
        self.config = replace(self.config, values={**self.config.values, **missing})

    def add(
        self,
        operator: type[Op],
        name: str,
        at: str | tuple[str, ...] | None = None,
        names: Names | None = None,
        **fields: Any,
    ) -> None:
        """Append an operator. If checkpoints differ, `at` lists the names of its module, the published one first."""
        at = LLAMA_MODULES.get(name, name) if at is None else at
        fields["spelling"] = Spelling((at,) if isinstance(at, str) else at, names or {}, self._layer_module)
        prefix = "" if self._layer is None else f"layers.{self._layer}."
        op = operator(name=prefix + name, layer=self._layer, **{**self._common, **fields})
        assert op.writes not in op.multiplied(), f"a shard of {op.name} would read what the shards before it wrote"
        self.ops.append(op)

    def cannot_execute(self, reason: str) -> None:
        if reason not in self.obstacles:
            self.obstacles.append(reason)

    def layers(self, at: str = "layers") -> Iterator[int]:
        """Operators added inside this loop belong to its layer, whose module is in the list `at`."""
        for layer in range(self.depth):
            self._layer, self._layer_module = layer, f"{at}.{layer}"
            yield layer
        self._layer, self._layer_module = None, ""

    def layer_types(self, usual: list[str], among: Collection[str], key: str = "layer_types") -> tuple[str, ...]:
        """The config's list with an entry for each layer, or else the family's `usual` one."""
        kinds = self.config.texts(key) or tuple(usual)
        if len(kinds) != self.depth or not set(kinds) <= set(among):
            raise self.config.wrong(key, f"a list of {self.depth} (num_hidden_layers) of {', '.join(among)}")
        return kinds

    def every(self, period: int, other: str) -> list[str]:
        """Full attention in every `period`th layer, and `other` in the rest."""
        return [other if (layer + 1) % period else FULL for layer in range(self.depth)]

    def windows(self, usual: list[str], default: int | None = None) -> list[int | None]:
        """Each layer's sliding window."""
        return [self.window(default) if kind == SLIDING else None for kind in self.layer_types(usual, (FULL, SLIDING))]

    def window(self, default: int | None = None) -> int:
        return self.config.size("sliding_window", default, most=MAX_POSITIONS)

    def optional_window(self, absent: int | None = None) -> int | None:
        return self.config.size_or_none("sliding_window", absent, most=MAX_POSITIONS)

    def head_dim(self, key: str = "head_dim", *, required: bool = False) -> int:
        """It is `required` in a family where a missing key does not mean hidden / heads."""
        if required or self.config.has(key):
            return self.config.size(key, most=MAX_HEAD_DIM)
        return self.split_hidden()

    def split_hidden(self) -> int:
        """The head size of a model whose heads share out the hidden vector."""
        heads = self.config.size("num_attention_heads")
        if self.hidden % heads or self.hidden // heads > MAX_HEAD_DIM:
            expected = f"a divisor of hidden_size ({self.hidden}) that leaves heads of at most {MAX_HEAD_DIM:,}"
            raise self.config.wrong("num_attention_heads", expected)
        return self.hidden // heads

    def kv_heads(self, key: str = "num_key_value_heads", *, optional: bool = False) -> int:
        """If `optional`, a config without the key has a KV head for each query head."""
        heads = self.config.size("num_attention_heads")
        kv_heads = self.config.size(key, heads if optional else None)
        if heads % kv_heads:
            raise self.config.wrong(key, f"a divisor of num_attention_heads ({heads})")
        return kv_heads

    def rope(
        self,
        default_theta: float = 10_000.0,
        *,
        dim: int | None = None,
        partial: float | None = None,
        interleaved: bool = False,
        layer_type: str | None = None,
    ) -> Rope:
        """Read RoPE for heads of `dim` features. `partial` is the default share of them that turn, if it may vary."""
        dim = dim or self.head_dim()
        try:
            rope = read_rope(self.config, dim, default_theta, partial, layer_type)
        except UnsupportedRope as reason:
            self.cannot_execute(str(reason))
            rope = plain_rope(dim - dim % 2)
        return replace(rope, interleaved=interleaved)

    def rope_layers(self) -> list[bool]:
        """Say which layers have RoPE, in a family whose others have no position encoding (NoPE)."""
        # Despite its name, no_rope_layers has a 1 for each layer with RoPE.
        if not (listed := self.config.integers("no_rope_layers")):
            return [kind != FULL for kind in self.every(self.config.size("no_rope_layer_interval", 4), SLIDING)]
        if len(listed) < self.depth:
            raise self.config.wrong("no_rope_layers", f"a list of {self.depth} (num_hidden_layers) ones and zeros")
        return [bool(each) for each in listed[: self.depth]]

    def soft_cap(self, key: str, absent: float | None = None) -> float | None:
        """Read a cap that null switches off."""
        if self.config.has(key):
            return self.config.number(key)
        return None if key in self.config.values else absent

    def biases(self, default: bool = False, key: str = "attention_bias") -> dict[str, Any]:
        """The fields of an attention that has a bias on all four projections, or on none."""
        return dict.fromkeys(("qkv_bias", "out_bias"), self.config.flag(key, default))

    def activation(self, key: str = "hidden_act", default: str = "silu") -> Nonlinearity:
        name = self.config.text(key, default).strip().lower()
        if name not in _ACTIVATIONS:
            self.cannot_execute(f"its {key} is {excerpt(name)}, which has no kernel")
        return _ACTIVATIONS.get(name, "gelu")

    def use_rms_norm(self, default_eps: float = 1e-6, key: str = "rms_norm_eps", gain_offset: float = 0.0) -> float:
        """Make every norm an RMSNorm, those of Q and K too, and return its epsilon."""
        self._norm = {"eps": self.config.number(key, default_eps, least=0), "gain_offset": gain_offset}
        return float(self._norm["eps"])

    def use_layer_norm(self, key: str = "layer_norm_epsilon") -> None:
        self._norm = {"eps": self.config.number(key, 1e-5, least=0), "centred": True, "bias": True}

    def embed(self, **fields: Any) -> None:
        self.add(Embed, "embed", rows=self.config.size("vocab_size"), adds=False, **fields)

    def positions(self, offset: int = 0, **fields: Any) -> None:
        rows = self.config.size("max_position_embeddings") + offset
        self.add(Embed, "positions", rows=rows, by="position", offset=offset, **fields)

    def norm(self, name: str, **fields: Any) -> None:
        self.add(Norm, name, **self._norm | fields)

    def post_norm(self, name: str, reads: str = "y", **fields: Any) -> None:
        """Normalise a block's output and add it to the residual stream, or to the activation `skip` in its place."""
        self.norm(name, reads=reads, writes="x", adds="skip" not in fields, **fields)

    def attention(self, *, kv_heads: int | None = None, head_dim: int | None = None, **fields: Any) -> None:
        heads, head_dim = self.config.size("num_attention_heads"), head_dim or self.head_dim()
        fields.setdefault("scale", head_dim**-0.5)
        if "rope" not in fields:
            fields["rope"] = self.rope(dim=head_dim)
        if fields.get("qk_norm"):
            fields = {"qk_norm_eps": self._norm["eps"], "gain_offset": self._norm.get("gain_offset", 0.0)} | fields
        self.add(Attention, "attention", heads=heads, kv_heads=kv_heads or self.kv_heads(), head_dim=head_dim, **fields)

    def mlp(self, inner: int | None = None, name: str = "mlp", **fields: Any) -> None:
        fields["activation"] = fields.get("activation") or self.activation()
        self.add(MLP, name, inner=inner or self.config.size("intermediate_size"), **fields)

    def router(self, chosen_key: str = "num_experts_per_tok", **fields: Any) -> None:
        experts = self.config.size("num_experts", most=MAX_EXPERTS)
        groups = fields.get("groups", 1)
        chosen = self.config.size(chosen_key, most=experts)
        if experts % groups or experts // groups * fields.get("kept_groups", 1) < chosen:
            self.cannot_execute(f"its {experts} experts cannot be chosen from {groups} equal groups (n_group)")
            groups = fields["groups"] = fields["kept_groups"] = 1
        fields["group_best"] = min(fields.get("group_best", 1), experts // groups)
        self.add(Router, "router", experts=experts, chosen=chosen, **fields)

    def grouped_routing(self, groups: int = 1, kept: int = 1, factor: float = 1.0) -> dict[str, Any]:
        """Give the fields of DeepSeek-V3's router. The arguments are what missing keys mean."""
        groups = self.config.size("n_group", groups)
        return {
            "scoring": "sigmoid",
            "corrected": True,
            "renormalise": self.config.flag("norm_topk_prob", True),
            "groups": groups,
            "kept_groups": self.config.size("topk_group", min(kept, groups), most=groups),
            "group_best": 2,
            "multiplier": self.config.number("routed_scaling_factor", factor),
        }

    def experts(self, inner: int | None = None, **fields: Any) -> None:
        """The experts that the last router chooses among."""
        router = next(op for op in reversed(self.ops) if isinstance(op, Router))
        fields["activation"] = fields.get("activation") or self.activation()
        fields.setdefault("names", _EXPERTS)
        inner = inner or self.config.size("moe_intermediate_size")
        self.add(Experts, "experts", inner=inner, experts=router.experts, chosen=router.chosen, **fields)

    def head(self, *, tied: bool = False, norm: str | None = "norm", **fields: Any) -> None:
        """Add the final norm, at the module `norm`, and the LM head. `tied` is what a missing key means."""
        if norm:
            self.norm("final_norm", at=norm)
        embed = self.ops[0]
        assert isinstance(embed, Embed)
        tied_to = embed.name if self.config.flag("tie_word_embeddings", tied) else None
        if tied_to and fields.get("bias"):
            raise self.config.wrong("tie_word_embeddings", "false in a model whose LM head has a bias")
        fields.setdefault("reads", "h" if norm else "x")
        self.add(LMHead, "head", hidden=embed.hidden, vocab=embed.rows, tied_to=tied_to, **fields)
