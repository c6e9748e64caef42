"""Real weights have outliers that random ones lack, and real configs have settings that tiny ones do not."""

import os

import pytest
import torch
import transformers

from opengemm.nn.hugging_face.step import idle_steps
from tests.pytorch.families import Trio

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not os.environ.get("OPENGEMM_TEST_DOWNLOADS"), reason="downloads models"),
    pytest.mark.filterwarnings("error::opengemm.messages.OpenGemmWarning"),
]
TEXTS = ["The capital of France is", "Water boils when it is heated to a temperature of"]


def loaded(name, kind, device, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    return Trio(kind.from_pretrained(name, dtype=torch.bfloat16), device), inputs


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_language_model_generates_as_the_stock_one(name, quick_device):
    trio, inputs = loaded(name, transformers.AutoModelForCausalLM, quick_device, "left")
    trio.assert_generation_agrees(inputs, new=4)
    assert idle_steps[trio.ours]._steps[0][1].operations


@torch.no_grad()
def test_an_encoder_gives_the_stock_ones_states(quick_device):
    trio, inputs = loaded("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, quick_device, "right")
    trio.assert_agree(lambda model: model(**inputs).last_hidden_state[inputs["attention_mask"] == 1])
