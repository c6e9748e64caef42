"""Quantised layers and prepared weights that a release saved.

Each entry of a `weights.pt` has a layer's options, its state dict, the pickled layer, the values of its weight and, for
a weight-only format, the `QuantizedWeight`.
"""

import copy

import pytest
import torch

import opengemm as og
from tests.pytorch.conftest import references  # noqa: F401
from tests.released import FOLDER
from tests.released.small_model import small_model

SAVED = [entry for path in sorted(FOLDER.glob("*/weights.pt")) for entry in torch.load(path, weights_only=False)]
each_saved = pytest.mark.parametrize("saved", SAVED, ids=lambda entry: "-".join(map(str, entry["options"].values())))


def test_every_format_that_keeps_codes_is_among_them():
    assert {entry["options"]["format"] for entry in SAVED} == {"fp8_frozen", "int4", "nvfp4", "mxfp4", "e4m3", "e5m2"}


@each_saved
@pytest.mark.usefixtures("references")
def test_a_layer_loads_whole(saved):
    copied, assigned = (og.nn.Linear(64, 8, device=device, **saved["options"]) for device in ("cpu", "meta"))
    copied.load_state_dict(saved["state_dict"])
    assigned.load_state_dict(saved["state_dict"], assign=True)
    x = torch.eye(64, dtype=saved["options"]["dtype"])
    for layer in (copied, assigned, saved["layer"]):
        assert torch.equal(layer.weight.dequantize(), saved["values"]) and layer.weight.dtype == x.dtype
        assert layer.state_dict().keys() == saved["state_dict"].keys()
        torch.testing.assert_close(layer(x), (saved["values"].T + saved["state_dict"]["bias"]).to(x.dtype))
    if "prepared" in saved:
        assert torch.equal(saved["prepared"].to("cpu").dequantize(), saved["values"])
        assert torch.equal(og.linear(x, saved["prepared"], copied.bias), copied(x))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/model.pt")), ids=lambda path: path.parent.name)
def test_a_model_loads_whole_although_its_swap_chose_other_layers(path):
    saved = torch.load(path)
    with pytest.warns(og.OpenGemmWarning, match="lm_head"):
        model = copy.deepcopy(og.nn.swap_modules(small_model(), "int4"))
    model.load_state_dict(saved)
    loaded = model.state_dict()
    assert loaded.keys() == saved.keys() and all(torch.equal(loaded[key], saved[key]) for key in saved)
