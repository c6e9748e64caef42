import dataclasses
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from opengemm.ops.gemm.op import GEMM
from opengemm.ops.gemm.portable.knobs import PortableConfig
from opengemm.ops.gemm.sm90.knobs import HopperConfig
from opengemm.ops.registry import OPS
from opengemm.spec.gpu import Gpu
from opengemm.tuning.merge import flaw_of, merge_stores
from opengemm.tuning.store import make_entry, read_entries, stored_config
from tests.cases import HOPPER_CASES
from tests.commands import ask
from tests.declared_cases import DECLARED_CASES
from tests.feature_cases import FEATURE_CASES

H100, H200 = Gpu("H100", "sm_90a", 132), Gpu("H200", "sm_90a", 132)


def problem(n):
    return GEMM.call_for("sm_90a", "bf16", (100, n, 304)).problem


def entry(n, stages, microseconds, gpu=H100):
    return make_entry(GEMM, problem(n), gpu, HopperConfig(128, 128, stages), microseconds)


def write(path, *entries):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"version": 1, "entries": entries}))
    return path


@pytest.mark.parametrize("order", [1, -1])
def test_the_faster_wins_for_each_gpu_model(capfd, tmp_path, store, order):
    write(store, entry(8, 2, 5.0), entry(16, 2, 5.0), entry(24, 2, 5.0))
    first = write(tmp_path / "a" / store.name, entry(8, 3, 4.0), entry(16, 3, 6.0), entry(16, 5, 1.0, H200))
    second = write(tmp_path / "b.json", entry(8, 4, 3.5), entry(24, 4, 5.0), entry(32, 4, 9.0))
    answer = ask(capfd, "merge", *[first.parent, second][::order])
    assert (answer["entries"], answer["added"]) == (5, 2)
    assert [stored_config(GEMM, problem(n), H100).stages for n in (8, 16, 24, 32)] == [4, 2, 2, 4]
    assert stored_config(GEMM, problem(16), H200).stages == 5


def test_an_invalid_or_untimed_entry_displaces_nothing_and_another_versions_is_carried(capfd, tmp_path):
    good, later = entry(8, 2, 5.0), {**entry(8, 99, 1.0), "revision": 1000}
    untimed = {name: value for name, value in entry(8, 3, 1.0).items() if name != "measured"}
    source = write(tmp_path / "a.json", entry(8, 99, 1.0), 7, untimed, {**good, "measured": {"us": "1,5"}}, later)
    target = write(tmp_path / "all.json", good)
    answer = ask(capfd, "merge", source, "--output", target)
    reasons = answer["invalid"]
    assert answer["unusable"] == 1
    assert json.loads(target.read_text())["entries"] == [good, later]
    assert [reason.split(":")[0] for reason in reasons] == [f"{source}, entry {number}" for number in (1, 2, 4)]


def test_an_entry_from_before_sm_120_had_a_kernel_is_carried_and_not_used(capfd, tmp_path, store):
    gpu, wanted = Gpu("RTX 5090", "sm_120", 170), GEMM.call_for("sm_120", "nvfp4", (100, 256, 512)).problem
    old = make_entry(GEMM, dataclasses.replace(wanted, portable=True), gpu, PortableConfig(64, 64, 3), 5.0)
    del old["problem"]["portable"]
    assert ask(capfd, "merge", write(tmp_path / "a.json", old))["invalid"] == []
    assert json.loads(store.read_text())["entries"] == [old] and stored_config(GEMM, wanted, gpu) is None


def test_the_targets_hand_written_entry_stays(capfd, tmp_path):
    mine = {name: value for name, value in entry(8, 3, 1.0).items() if name != "measured"}
    target = write(tmp_path / "all.json", mine)
    assert ask(capfd, "merge", write(tmp_path / "a.json", entry(8, 2, 9999.0)), "--output", target)["replaced"] == 0
    assert json.loads(target.read_text())["entries"] == [mine]


def test_a_file_that_is_no_store_stops_the_merge_before_anything_is_written(capfd, tmp_path, store):
    source, notes = write(tmp_path / "a.json", entry(8, 2, 5.0)), tmp_path / "notes.json"
    notes.write_text("mine")
    for words in ((source, notes), (source, "--output", notes)):
        assert "notes.json cannot be read as a config store: line 1" in ask(capfd, "merge", *words)["error"]["message"]
    assert notes.read_text() == "mine" and not store.exists()


@pytest.mark.parametrize("change", [{"m": 100}, {"fast_accum": False}])
def test_an_entry_that_no_call_would_find_is_named_with_the_cure(capfd, tmp_path, change):
    good = entry(8, 2, 5.0)
    edited = write(tmp_path / "edited.json", {**good, "problem": good["problem"] | change}, {**good, "sms": "132"})
    first, second = ask(capfd, "merge", edited)["invalid"]
    assert json.dumps(good["problem"]) in first and "sms must be an integer" in second


def test_what_the_tuner_stores_for_any_operator_is_valid():
    for case in (*HOPPER_CASES, *FEATURE_CASES, *DECLARED_CASES):
        call = case.call()
        assert flaw_of(make_entry(case.op, call.problem, H100, case.config, 1.0), OPS) is None, case.name


def test_a_name_in_another_case_is_named_with_the_cure():
    assert flaw_of({**entry(8, 2, 5.0), "op": "GEMM"}, OPS) == 'no call has its op, which should read "gemm"'


@pytest.mark.parametrize("theirs, stages", [(1.0, 3), (9.0, 2)])
def test_fields_that_we_do_not_know_survive_whichever_entry_wins(tmp_path, theirs, stages):
    paths = []
    for name, each in (("ours", entry(8, 2, 5.0)), ("theirs", entry(8, 3, theirs))):
        marked = {**each, name: 1, "measured": {**each["measured"], name: 2}}
        paths.append(tmp_path / f"{name}.json")
        paths[-1].write_text(json.dumps({"version": 1, name: 3, "entries": [marked]}))
    merge_stores(paths[1:], paths[0], OPS)
    saved = json.loads(paths[0].read_text())
    (winner,) = saved["entries"]
    assert [(winner[name], winner["measured"][name], saved[name]) for name in ("ours", "theirs")] == [(1, 2, 3)] * 2
    assert (winner["config"]["stages"], winner["measured"]["us"]) == (stages, min(theirs, 5.0))


def test_concurrent_merges_through_links_lose_nothing(tmp_path):
    target = write(tmp_path / "real" / "all.json")
    links = [tmp_path / "one.json", tmp_path / "other.json"]
    for link in links:
        link.symlink_to(target)
    sources = [write(tmp_path / f"{n}.json", entry(8 * n, 2, 5.0)) for n in range(1, 51)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda source, link: merge_stores([source], link, OPS), sources, itertools.cycle(links)))
    assert len(read_entries(target)) == 50 and all(link.is_symlink() for link in links)


def test_a_merge_beyond_the_limit_is_refused_before_any_entry_is_judged(tmp_path, monkeypatch):
    monkeypatch.setattr("opengemm.tuning.store.MOST_ENTRIES", 2)
    monkeypatch.delattr("opengemm.tuning.merge.parse_entry")
    sources = [write(tmp_path / f"{n}.json", entry(n, 2, 5.0), entry(n + 8, 2, 5.0)) for n in (8, 16)]
    with pytest.raises(ValueError, match=r"3 entries in .* are beyond the 2 that a store may have"):
        merge_stores(sources, tmp_path / "all.json", OPS)
    assert not (tmp_path / "all.json").exists()
