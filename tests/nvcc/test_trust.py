"""Code is loaded only from a cache that no other user can write to."""

import grp
import os
import pwd
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import opengemm as og
from opengemm.build import cache, trust
from opengemm.codegen.source import Source
from tests.commands import ask

SOURCE = Source("", "sm_90a")


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """A file that passes its checksum, in a cache that others may read."""
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o755)
    return cache.cached(SOURCE, ".so", lambda *_: b"planted")


def fetched():
    return cache.cached(SOURCE, ".so", lambda *_: b"ours").read_bytes()


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o775])
@pytest.mark.parametrize("level", range(3), ids=["file", "folder", "cache"])
def test_what_others_can_write_to_is_not_loaded(planted, level, mode, monkeypatch):
    monkeypatch.setattr(trust, "_is_own_group", lambda _: False)
    [planted, *planted.parents][level].chmod(mode)
    with pytest.warns(og.OpenGemmWarning, match="other users can write.*OPENGEMM_TRUST_CACHE") as caught:
        assert fetched() == fetched() == b"ours"
    assert len(caught) == 1 and planted.read_bytes() == b"planted"


def test_another_users_cache_is_loaded_only_on_request(planted, monkeypatch, capfd):
    if os.geteuid() == 0:
        os.chown(planted.parent.parent, 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4321)
    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    with pytest.raises(og.FrozenError, match="belongs to another user"), pytest.warns(og.OpenGemmWarning):
        fetched()
    (finding,) = (each for each in ask(capfd, "doctor")["findings"] if each["name"] == "cache")
    assert finding["status"] == "problem" and "OPENGEMM_TRUST_CACHE" in finding["cure"]
    monkeypatch.setenv("OPENGEMM_TRUST_CACHE", "1")
    assert fetched() == b"planted"


def test_only_a_plain_yes_gives_trust(planted, monkeypatch):
    monkeypatch.setenv("OPENGEMM_TRUST_CACHE", "none")
    with pytest.raises(ValueError, match="OPENGEMM_TRUST_CACHE is 'none', and must be 1 or 0"):
        fetched()


def test_neither_a_link_nor_an_access_list_hides_other_writers(planted, tmp_path, monkeypatch):
    root, open_to_all = cache.cache_folder(), planted.parent.rename(tmp_path / "elsewhere")
    root.chmod(0o700), open_to_all.chmod(0o777), planted.parent.symlink_to(open_to_all)
    assert trust.why_untrusted(root, planted.parent.name) == f"other users can write to {planted.parent}"
    root.chmod(0o770)
    monkeypatch.setattr(trust, "_is_own_group", lambda _: True)
    assert trust.why_untrusted(root) is None
    monkeypatch.setattr(os, "listxattr", lambda _: ["system.posix_acl_access"])
    assert trust.why_untrusted(root) == f"other users can write to {root}"


def test_a_cache_that_others_could_swap_for_their_own_is_not_loaded():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        above = Path(name)
        (above / "shared" / "cache").mkdir(0o700, parents=True)
        (above / "link").symlink_to("shared/cache")
        for top, shared, is_trusted in [(0o755, 0o777, False), (0o755, 0o1777, True), (0o700, 0o777, True)]:
            above.chmod(top), (above / "shared").chmod(shared)
            reason = None if is_trusted else f"other users can write to {above / 'shared'}"
            assert trust.why_untrusted(above / "shared" / "cache") == trust.why_untrusted(above / "link") == reason


def test_a_lax_umask_and_a_closed_cache_cost_nothing(planted):
    planted.unlink()
    previous = os.umask(0)
    try:
        other = cache.cached(Source("\n", "sm_90a"), ".so", lambda *_: b"first")
    finally:
        os.umask(previous)
    assert trust.why_untrusted(cache.cache_folder(), *other.parts[-2:]) is None
    other.parent.chmod(0o777)
    cache.cache_folder().chmod(0o700)
    assert trust.why_untrusted(cache.cache_folder(), *other.parts[-2:]) is None


@pytest.mark.parametrize(
    "group_id, name, members, is_own",
    [(1000, "me", [], True), (1000, "me", ["you"], False), (50, "staff", [], False), (0, "me", [], False)],
)
def test_a_users_private_group_is_nobody_else(group_id, name, members, is_own, monkeypatch):
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_mem=members))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="me"))
    assert trust._is_own_group(group_id) == is_own
