"""Accelerated models of many families give the stock models' results."""

import pytest
import torch

from tests.pytorch.families import Trio, gradients, padded, tiny, tokens

WINDOW = {"sliding_window": 4}
DECODERS = {"llama": {}, "gpt2": {}, "gemma3_text": WINDOW, "phi3": {}, "mistral": WINDOW}


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_agrees_whatever_the_padding(family, quick_device):
    trio = Trio(tiny(family, **DECODERS[family]), quick_device)
    left, right = (padded(side, device=quick_device) for side in ("left", "right"))
    with torch.no_grad():
        trio.assert_agree(lambda model: model(tokens(2, 9, quick_device)).logits)
        trio.assert_agree(lambda model: model(**left).logits[left["attention_mask"] == 1])
    labels = right["input_ids"].masked_fill(right["attention_mask"] == 0, -100)
    trio.assert_agree(lambda model: gradients(model, model(**right, labels=labels).loss))
