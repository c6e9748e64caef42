"""`opengemm cache`, and what `opengemm doctor` says of a machine in trouble. Each test has a cache of its own."""

import os
import time

import pytest
import torch

from opengemm.build.products import checksum
from opengemm.cli import doctor
from tests.commands import ask


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENGEMM_NVCC", "/nowhere/nvcc")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return tmp_path / "cache"


def put(cache, number, days_idle, name=None):
    data = bytes([number]) * 1024
    path = cache / f"{number:032x}" / (name or f"{'a' * 12}-{checksum(data)}.so")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.with_name(".lock").touch()
    os.utime(path, (time.time() - days_idle * 86400, time.time() - max(days_idle, 0) * 86400))
    return path


def test_an_absent_cache_is_empty_and_stays_absent(capfd, cache):
    assert ask(capfd, "cache")["bytes"] == ask(capfd, "cache prune --all")["pruned_files"] == 0
    assert not cache.exists()


@pytest.mark.parametrize(
    "flags, kept",
    [
        ("", [1, 2, 3]),
        ("--older-than 7", [1, 3]),
        ("--max-size 1.5K", [3]),
        ("--all", []),
        ("--all --dry-run", [1, 2, 3]),
    ],
)
def test_pruning_takes_the_least_recently_used(capfd, cache, flags, kept):
    paths = {number: put(cache, number, days) for number, days in ((1, 5), (2, 30), (3, 2))}
    answer = ask(capfd, "cache prune", flags)
    assert [number for number, path in paths.items() if path.parent.exists()] == kept
    assert (answer["files"], answer["bytes"]) == (len(kept), 1024 * len(kept))


def test_checking_a_file_does_not_count_as_using_it(capfd, cache):
    put(cache, 1, 30)
    assert [ask(capfd, "cache prune --older-than", days)["pruned_files"] for days in (60, 7)] == [0, 1]


def test_the_damaged_go_and_what_is_not_ours_or_is_being_written_stays(capfd, cache):
    damaged, abandoned = put(cache, 1, 0), put(cache, 2, 1, f".{'b' * 32}.partial")
    os.truncate(damaged, 10)
    spared = [put(cache, 3, 0, f".{'c' * 32}.partial"), put(cache, 4, 99, "notes.txt"), cache / "mine" / damaged.name]
    spared[2].parent.mkdir()
    spared[2].touch()
    assert ask(capfd, "cache prune")["pruned_files"] == 2 and not damaged.exists() and not abandoned.exists()
    assert ask(capfd, "cache prune --all")["pruned_files"] == 0 and all(path.exists() for path in spared)


@pytest.mark.parametrize("ending", [".my-notes.txt", ".bak", "~", " (copy).so"])
def test_a_name_that_only_starts_as_ours_is_not_ours(capfd, cache, ending):
    library = put(cache, 1, 0)
    (mine := library.with_name(library.name + ending)).write_text("mine")
    assert ask(capfd, "cache prune --all")["pruned_files"] == 1 and mine.exists() and not library.exists()


def troubles(capfd):
    answer = ask(capfd, "doctor")
    found = {(each["name"], each["status"]): each for each in answer["findings"] if each["status"] != "ok"}
    assert all(each["cure"] for each in found.values())
    assert answer["exit_code"] == any(status == "problem" for _, status in found)
    return found


def test_the_doctor_names_each_trouble_and_changes_nothing(capfd, cache, store):
    os.truncate(put(cache, 1, 0), 10)
    store.parent.mkdir()
    store.write_text('{"version": 1,\n oops')
    found = troubles(capfd)
    assert found.keys() == {("gpu", "warning"), ("compiler", "problem"), ("cache", "warning"), ("store", "problem")}
    assert "OPENGEMM_NVCC" in found["compiler", "problem"]["cure"] and "line 2" in found["store", "problem"]["detail"]
    assert ask(capfd, found["cache", "warning"]["cure"].removeprefix("Run: opengemm"))["pruned_files"] == 1
    assert ("cache", "warning") not in troubles(capfd) and os.listdir(store.parent) == [store.name]


def test_a_frozen_machine_needs_a_cache_and_no_compiler(capfd, cache, monkeypatch):
    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    assert troubles(capfd).keys() == {("gpu", "warning"), ("cache", "problem")}
    put(cache, 1, 0)
    assert troubles(capfd).keys() == {("gpu", "warning")}


def test_folders_that_cannot_be_written(capfd, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ("OPENGEMM_CACHE", "OPENGEMM_CONFIGS"):
        monkeypatch.setenv(name, str(tmp_path / "file" / "folder"))
    found = troubles(capfd)
    assert all("cannot be written" in found[name, "warning"]["detail"] for name in ("cache", "store"))


@pytest.mark.parametrize(
    "driver, torch_cuda, cause",
    [
        (None, "13.0", "no NVIDIA driver"),
        ((13, 0), None, "CPU-only build"),
        ((12, 4), "13.0", "the driver supports 12.4"),
        ((13, 0), "12.8", "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_why_there_is_no_gpu(capfd, monkeypatch, driver, torch_cuda, cause):
    monkeypatch.setattr(doctor, "driver_release", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cause in troubles(capfd)["gpu", "warning"]["detail"]
