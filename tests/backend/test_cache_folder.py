"""The cache's folder: its place, its privacy, its size and its command."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ortbridge
from ortbridge import cli, disk_cache

pytestmark = pytest.mark.usefixtures("cache")


def name(number):
    return f"{disk_cache.digest(number)}-{disk_cache.digest()}.graph"


def test_its_place(monkeypatch, tmp_path):
    monkeypatch.delenv("ORTBRIDGE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert disk_cache.folder() == tmp_path / ".cache" / "ortbridge"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert disk_cache.folder() == tmp_path / "other" / "ortbridge"


def test_off_writes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("ORTBRIDGE_CACHE_DIR", "off")
    ortbridge.ORTModule(torch.nn.ReLU(), strict=True)(torch.ones(2))
    assert not list(tmp_path.iterdir())
    assert cli.main(["cache"]) == 0
    assert "is off" in capsys.readouterr().out


def test_it_is_private(cache):
    disk_cache.write(name(0), b"content")
    assert [stat.S_IMODE(p.stat().st_mode) for p in (cache, cache / name(0))] == [0o700, 0o600]


@pytest.mark.parametrize("part", ["", name(0)])
@pytest.mark.parametrize("mode", [0o720, 0o702])
def test_what_others_can_write_is_not_read(cache, part, mode):
    disk_cache.write(name(0), b"content")
    (cache / part).chmod(mode)
    with pytest.warns(UserWarning, match="other users can write") as caught:
        assert [disk_cache.read(name(0)) for _ in range(2)] == [None, None]
    assert len(caught) == 1


def test_another_users_folder_is_not_read(cache, monkeypatch):
    disk_cache.write(name(0), b"content")
    if os.geteuid() == 0:
        os.chown(cache, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.warns(UserWarning, match="belongs to another user"):
        assert disk_cache.read(name(0)) is None


def test_an_entry_is_only_read_under_its_own_name(cache):
    disk_cache.write(name(0), b"content")
    (cache / name(0)).rename(cache / name(1))
    assert disk_cache.read(name(1)) is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_warns_once_and_leaves_nothing(cache, monkeypatch, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    x = torch.randn(3)
    with pytest.warns(UserWarning, match=os.strerror(code)) as caught:
        results = [ortbridge.ORTModule(torch.nn.ReLU(), strict=True)(x) for _ in range(2)]
    torch.testing.assert_close(results, [x.relu()] * 2)
    assert len([each for each in caught if "ortbridge" in str(each.message)]) == 1
    assert not list(cache.iterdir())


def test_a_file_in_the_folders_place_warns(cache):
    cache.write_text("")
    with pytest.warns(UserWarning, match="cannot be read"):
        assert ortbridge.ORTModule(torch.nn.ReLU(), strict=True)(torch.ones(1)) == 1


def test_readers_never_see_half_an_entry():
    contents = [bytes([number]) * 200_000 for number in range(4)]

    def write_and_read(content):
        disk_cache.write(name(0), content)
        return disk_cache.read(name(0))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 10)) <= set(contents)


def test_the_least_recently_used_go_first(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 3500)
    for number in range(3):
        disk_cache.write(name(number), bytes(1000))
        os.utime(cache / name(number), (number, number))
    disk_cache.mark_used(name(0))
    disk_cache.write(name(3), bytes(1000))
    assert {path.name for path in cache.iterdir()} == {name(0), name(2), name(3)}


def test_the_command_shows_it_and_clears_only_entries(cache, capsys):
    assert cli.main(["cache"]) == 0
    assert "entries  0" in capsys.readouterr().out
    disk_cache.write(name(0), b"content")
    (cache / "notes.graph").write_text("the user's")
    assert cli.main(["cache"]) == 0
    assert f"folder   {cache}\nentries  1\n" in capsys.readouterr().out
    assert cli.main(["cache", "clear"]) == 0
    assert [path.name for path in cache.iterdir()] == ["notes.graph"]
