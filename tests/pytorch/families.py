"""Tiny models of many families, and how to tell that an accelerated one agrees with the stock one."""

import copy
import inspect

import torch
import transformers

import opengemm as og

VOCAB = 128
SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model"), 128),
    **dict.fromkeys(("intermediate_size", "n_inner", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 256),
    **dict.fromkeys(("intermediate_size_mlp", "moe_intermediate_size", "shared_expert_intermediate_size"), 256),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv"), 32),
    **{"num_key_value_heads": 2, "num_experts_per_tok": 2, "vocab_size": VOCAB, "image_size": 32, "patch_size": 8},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
CAUSAL, SEQ2SEQ, PLAIN = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM, transformers.AutoModel


def tiny(family, kind=CAUSAL, **changes):
    """In bf16 and eval mode. No weight keeps its initial value, since ones and zeros hide faults."""
    defaults = transformers.AutoConfig.for_model(family)
    fields = {defaults.attribute_map.get(name, name): size for name, size in SIZES.items()}
    config = transformers.AutoConfig.for_model(
        family, **{name: size for name, size in fields.items() if name in defaults.to_dict()} | changes
    )
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation=changes.get("attn_implementation"), dtype=torch.bfloat16)
    with torch.no_grad():
        for each in model.parameters():
            if each.ndim == 1:
                each.add_(torch.randn_like(each), alpha=0.2)
            else:
                each.normal_(std=0.08)
    return model.eval()


class Trio:
    """The stock model in f32 and in its own type, and an accelerated copy."""

    def __init__(self, stock, device, *arguments, **options):
        self.stock = stock.to(device)
        self.exact, self.ours = (
            copy.deepcopy(stock).float(),
            og.nn.accelerate(copy.deepcopy(stock), *arguments, **options),
        )

    def assert_agree(self, results_of):
        """Each of our results is within twice the stock model's own error."""
        exact, stock, ours = (results_of(model) for model in (self.exact, self.stock, self.ours))
        if not isinstance(exact, dict):
            exact, stock, ours = ({"result": each} for each in (exact, stock, ours))
        assert ours.keys() == exact.keys()
        for name, truth in exact.items():
            assert (ours[name].shape, ours[name].dtype) == (stock[name].shape, stock[name].dtype), name
            error, allowed = ((each[name].float() - truth).norm() for each in (ours, stock))
            assert error <= 2 * allowed + 2**-9 * truth.norm(), (name, error / truth.norm(), allowed / truth.norm())

    def assert_generation_agrees(self, inputs, model=None, new=6):
        """Each step's logits are those that the stock model has for the same tokens, with no cache."""
        options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "output_logits": True}
        made = (model or self.ours).generate(**inputs, **options, return_dict_in_generate=True)
        masks = torch.nn.functional.pad(inputs["attention_mask"], (0, new), value=1)
        rows = [ids[mask == 1][None, :-1] for ids, mask in zip(made.sequences, masks, strict=True)]

        @torch.no_grad()
        def logits(model):
            if model is self.ours:
                return torch.stack(made.logits, 1)
            return torch.cat([model(row, use_cache=False).logits[:, -new:] for row in rows]).float()

        self.assert_agree(logits)


def given(cache):
    """As the argument of a model, under the name that this version of transformers has for it."""
    names = inspect.signature(transformers.LlamaModel.forward).parameters
    return {"cache" if "cache" in names else "past_key_values": cache}


def tokens(batch, length, device="cpu"):
    return torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(length)).to(device)


def padded(side, length=12, device="cpu"):
    mask = torch.arange(length) < torch.tensor([[length], [length - 5], [2]])
    mask = (mask.flip(1) if side == "left" else mask).long().to(device)
    return {"input_ids": tokens(3, length, device) * mask, "attention_mask": mask}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    found = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return {"loss": loss.detach(), "gradients": torch.cat(found)}
