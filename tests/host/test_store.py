import dataclasses
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from opengemm.ops.gemm.op import GEMM
from opengemm.ops.gemm.sm90.knobs import HopperConfig
from opengemm.ops.registry import OPS
from opengemm.spec.fields import from_fields
from opengemm.spec.gpu import Gpu, typical_gpu
from opengemm.tuning.store import SHIPPED, rewriting, store_config, stored_config, user_store

H100, H200, PCIE = Gpu("H100", "sm_90a", 132), Gpu("H200", "sm_90a", 132), Gpu("H100 PCIe", "sm_90a", 114)
FIRST, SECOND = HopperConfig(128, 128, 3), HopperConfig(128, 64, 5)
PROBLEM = GEMM.call_for("sm_90a", "bf16", (100, 200, 304)).problem


def save(config=FIRST, gpu=H100, problem=PROBLEM):
    store_config(GEMM, problem, gpu, config, 1.0)


def lookup(gpu=H100, problem=PROBLEM):
    return stored_config(GEMM, problem, gpu)


def test_reading_writes_nothing(store):
    assert lookup() is None
    assert not store.parent.exists()


def test_this_gpu_comes_before_one_like_it():
    save(FIRST, H100)
    assert (lookup(H100), lookup(H200), lookup(PCIE)) == (FIRST, FIRST, None)
    save(SECOND, H200)
    assert (lookup(H100), lookup(H200)) == (FIRST, SECOND)


def test_a_gpu_known_only_by_its_architecture_takes_any_sm_count():
    save(FIRST, PCIE)
    assert (lookup(typical_gpu("sm_90a")), lookup(H100)) == (FIRST, None)


def test_the_key_is_the_whole_problem_and_the_kernels_revision(store, monkeypatch):
    save(SECOND)
    save(FIRST)
    assert len(json.loads(store.read_text())["entries"]) == 1
    for change in ({"dtype": "f16"}, {"out": "bf16"}, {"m": 256}, {"repack_b": True}, {"out_order": "col"}):
        assert lookup(problem=dataclasses.replace(PROBLEM, **change)) is None
    monkeypatch.setattr(GEMM.kernel_for(PROBLEM), "revision", 1000)
    assert lookup() is None


def test_whole_numbers_written_with_a_point_still_match(store):
    save()
    store.write_text(json.dumps(json.loads(store.read_text(), parse_int=float)))
    assert '"n": 200.0' in store.read_text()
    assert lookup() == FIRST


def test_where_the_store_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENGEMM_CONFIGS", "mine.json")
    assert user_store() == tmp_path / "mine.json"
    monkeypatch.delenv("OPENGEMM_CONFIGS")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert user_store() == tmp_path / "data" / "opengemm" / "tuned_configs.json"
    (tmp_path / "opengemm-configs").mkdir()
    assert user_store() == tmp_path / "opengemm-configs" / "tuned_configs.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_store_saved_by_a_windows_editor_reads_the_same(store, encoding):
    save()
    store.write_bytes(store.read_text().replace("\n", "\r\n").encode(encoding))
    assert lookup() == FIRST


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda text: text[:90], lambda _: b"[]", lambda text: b"// mine\n" + text, lambda _: b"\xc3("],
)
def test_an_unreadable_store_is_a_miss_with_one_warning_and_is_set_aside_whole(store, damage):
    save()
    damaged = damage(store.read_bytes())
    store.write_bytes(damaged)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert lookup() is None and lookup() is None
        save(SECOND)
        assert lookup() == SECOND
    (warning,) = caught
    assert str(store) in str(warning.message) and "unreadable" in str(warning.message)
    assert store.with_name("tuned_configs.json.unreadable-1").read_bytes() == damaged


def test_a_later_versions_store_is_left_alone(store):
    store.parent.mkdir()
    store.write_text('{"version": 2, "tables": {}}')
    with pytest.warns(UserWarning, match="format version 2"):
        assert lookup() is None
    with pytest.raises(ValueError, match="format version 2"):
        save()
    assert store.read_text() == '{"version": 2, "tables": {}}'


def test_entries_that_cannot_be_used_are_skipped_and_kept(store):
    save()
    (entry,) = json.loads(store.read_text())["entries"]
    strange = [{**entry, "config": {**entry["config"], "stages": "${evil}"}}, {**entry, "problem": {"dtype": "f3"}}, 7]
    store.write_text(json.dumps({"version": 1, "entries": strange}))
    with pytest.warns(UserWarning, match="ignoring"):
        assert lookup() is None
    save(gpu=H200)
    assert json.loads(store.read_text())["entries"][:3] == strange


def test_concurrent_writers_lose_nothing():
    problems = [dataclasses.replace(PROBLEM, n=8 * index) for index in range(1, 101)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda problem: save(problem=problem), problems))
    assert [lookup(problem=problem) for problem in problems] == [FIRST] * 100


def test_every_shipped_entry_is_measured_valid_and_found_and_the_users_comes_first():
    entries = json.loads(SHIPPED.read_text())["entries"]
    assert len(entries) == len(SHIPPED.read_text().splitlines()) - 2 > 0
    for entry in entries:
        op = OPS[entry["op"]]
        problem = from_fields(op.problem_type, entry["problem"], "problem")
        assert entry["measured"]["us"] > 0 and problem.arch == "sm_90a"
        found = stored_config(op, problem, Gpu(entry["gpu"], problem.arch, entry["sms"]))
        assert found == op.kernel_for(problem).parse_config(problem, entry["config"])

    shipped = GEMM.call_for("sm_90a", "bf16", (4096, 4096, 4096)).problem
    assert lookup(problem=shipped) not in (None, SECOND)
    save(SECOND, H200, shipped)
    assert lookup(problem=shipped) == SECOND


def test_fields_that_we_do_not_know_survive_at_every_level(store):
    save()
    (entry,) = json.loads(store.read_text())["entries"]
    mine = {**entry, "note": "kept", "measured": {"us": 7.0, "watts": 650.0}}
    store.write_text(json.dumps({"owner": {"weight": 1.0}, "entries": [mine], "version": 1}))
    save(SECOND)
    saved = json.loads(store.read_text())
    (entry,) = saved["entries"]
    assert repr((saved["owner"], entry["note"], entry["measured"]["watts"])) == "({'weight': 1.0}, 'kept', 650.0)"
    assert (lookup(), entry["measured"]["us"]) == (SECOND, 1.0)


@pytest.mark.parametrize(
    "entries, limit",
    [("[[[]]]," * 2_000_000, "6,000,000 values"), ("0," * 250_000, "250,000")],
    ids=["values", "entries"],
)
def test_a_store_beyond_a_limit_is_neither_read_nor_changed(store, entries, limit):
    store.parent.mkdir()
    store.write_text(text := f'{{"version": 1, "entries": [{entries} 0]}}')
    with pytest.warns(UserWarning, match=f"beyond the {limit}"):
        assert lookup() is None
    with pytest.raises(ValueError, match=f"beyond the {limit}"):
        save()
    assert store.read_text() == text


def test_a_private_store_that_is_set_aside_stays_private(tmp_path):
    (path := tmp_path / "private.json").write_text("// mine")
    path.chmod(0o600)
    with rewriting(path):
        pass
    copy = tmp_path / "private.json.unreadable-1"
    assert (copy.read_text(), copy.stat().st_mode & 0o777) == ("// mine", 0o600)
