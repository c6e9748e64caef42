"""The layers of the commonest language models, worked out from their configs where transformers cannot be asked."""

from collections.abc import Iterator

from opengemm.workloads.layers import HEAD, Layers, Weight
from opengemm.workloads.model_config import ModelConfig

_DENSE = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2", "granite", "gpt2")
MODEL_TYPES = (*_DENSE, "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3")
_WITH_OWN_HEAD_SIZE = ("qwen3", "gemma", "gemma2", "gemma3_text")
_WITH_OWN_KV_HEADS = ("mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3_moe", *_WITH_OWN_HEAD_SIZE)
_WITH_NORMED_HEADS = ("qwen3", "qwen3_moe", "gemma3_text")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_BLOCK = "model.layers.*"


def known_layers(config: ModelConfig) -> Layers:
    model = _Model(config)
    return Layers(config, list(model.weights()), model.norm_widths, {})


class _Model:
    def __init__(self, config: ModelConfig) -> None:
        self._config, self._type = config, config.text("model_type", default="")
        self._hidden = config.size("hidden_size", "n_embd")
        self.norm_widths = set() if self._type == "gpt2" else {self._hidden}  # `weights` adds those within attention

    def weights(self) -> Iterator[Weight]:
        if self._type == "gpt2":
            yield from self._gpt2_block()
        else:
            attention = self._latent_attention() if self._config.has("kv_lora_rank") else self._attention()
            yield from (weight._replace(name=f"{_BLOCK}.self_attn.{weight.name}") for weight in attention)
            yield from (weight._replace(name=f"{_BLOCK}.mlp.{weight.name}") for weight in self._feed_forward())
        yield Weight(HEAD, self._config.size("vocab_size"), self._hidden)

    def _gpt2_block(self) -> Iterator[Weight]:
        hidden, inner = self._hidden, self._config.size("n_inner", default=4 * self._hidden)
        attention = {"attn.c_attn": (3 * hidden, hidden), "attn.c_proj": (hidden, hidden)}
        for name, (n, k) in {**attention, "mlp.c_fc": (inner, hidden), "mlp.c_proj": (hidden, inner)}.items():
            yield Weight(f"transformer.h.*.{name}", n, k, bias=True, is_transposed=True)

    def _attention(self) -> Iterator[Weight]:
        config, kind, hidden = self._config, self._type, self._hidden
        heads = config.size("num_attention_heads")
        size = config.size("head_dim", default=None if kind in _WITH_OWN_HEAD_SIZE else hidden // heads)
        kv_heads = config.size("num_key_value_heads", default=None if kind in _WITH_OWN_KV_HEADS else heads)
        queries, keys, bias = heads * size, kv_heads * size, config.flag("attention_bias")
        qkv_bias = config.flag("qkv_bias", True) if kind in ("qwen2", "qwen2_moe") else bias
        self.norm_widths |= {size} if kind in _WITH_NORMED_HEADS else {queries, keys} if kind == "olmo2" else set()
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        for name, rows in ({"qkv_proj": sum(parts.values())} if kind == "phi3" else parts).items():
            yield Weight(name, rows, hidden, qkv_bias)
        yield Weight("o_proj", hidden, queries, bias)

    def _latent_attention(self) -> Iterator[Weight]:
        config, hidden, bias = self._config, self._hidden, self._config.flag("attention_bias")
        heads = config.size("num_attention_heads")
        plain, rotary, value = (config.size(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
        query_rank, kv_rank = config.size("q_lora_rank", default=0), config.size("kv_lora_rank")
        self.norm_widths |= {query_rank, kv_rank} - {0}
        if query_rank:
            yield Weight("q_a_proj", query_rank, hidden, bias)
        yield Weight("q_b_proj" if query_rank else "q_proj", heads * (plain + rotary), query_rank or hidden)
        yield Weight("kv_a_proj_with_mqa", kv_rank + rotary, hidden, bias)
        yield Weight("kv_b_proj", heads * (plain + value), kv_rank)
        yield Weight("o_proj", hidden, heads * value, bias)

    def _feed_forward(self) -> Iterator[Weight]:
        config = self._config
        experts = config.size(*_EXPERT_COUNTS, default=0)
        has_dense_layers = (
            config.size("first_k_dense_replace", default=0)
            or config.size("decoder_sparse_step", default=1) > 1
            or config.value("mlp_only_layers")
        )
        if has_dense_layers or not experts:
            yield from self._gated("", config.size("intermediate_size"), is_fused=self._type == "phi3")
        if experts:
            width = config.size("moe_intermediate_size", "intermediate_size")
            yield Weight("gate", experts, self._hidden)
            yield from (weight._replace(experts=experts) for weight in self._gated("experts.", width, is_fused=True))
            if shared := config.size("shared_expert_intermediate_size", default=0):
                yield Weight("shared_expert_gate", 1, self._hidden)
            if shared := shared or width * config.size("n_shared_experts", default=0):
                yield from self._gated("shared_experts.", shared, is_fused=False)

    def _gated(self, prefix: str, width: int, is_fused: bool) -> Iterator[Weight]:
        bias = self._config.flag("mlp_bias")
        for name, rows in ({"gate_up_proj": 2 * width} if is_fused else {"gate_proj": width, "up_proj": width}).items():
            yield Weight(prefix + name, rows, self._hidden, bias)
        yield Weight(f"{prefix}down_proj", self._hidden, width, bias)
