"""The script that times models runs, at tiny sizes."""

import json
import runpy

import pytest

from tests.conftest import ROOT


@pytest.mark.exhaustive
def test_each_row_compares_models_that_agree(references, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    script = runpy.run_path(str(ROOT / "scripts" / "benchmark_models.py"))
    rows = [row for row in script["ROWS"] if row != "start"]  # whose processes would build every kernel
    assert script["main"]([*rows, "--tiny", "--rounds", "1", "--output", str(tmp_path / "figures.json")]) == 0
    figures = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert list(figures) == rows and all(each["speed_up"] > 0 and not each["warnings"] for each in figures.values())
    assert all(figures[row]["logits_error"] < 2**-5 for row in ("8b", "8b-batch", "1b", "experts"))
    assert figures["encoder"]["error"] < 2**-5
    for row in ("fine-tune", "lora"):
        assert figures[row]["ours_losses"] == pytest.approx(figures[row]["stock_losses"], rel=2**-7)
