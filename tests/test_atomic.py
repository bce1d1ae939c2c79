import os
import stat
import struct

import pytest

from tfspeed.atomic import replacing
from tfspeed.plan import plan_file
from tfspeed.plan.settings import Plan
from tfspeed.report.record import Report


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o444, 0o775])
def test_a_replaced_file_keeps_its_mode_and_is_never_more_open(tmp_path, wanted):
    (file := tmp_path / "file").write_text("old")
    file.chmod(wanted)
    with replacing(file) as partial:
        partial.write_text("new")
        assert mode(partial) == 0o600
    assert (file.read_text(), mode(file), list(tmp_path.iterdir())) == ("new", wanted, [file])


def test_a_new_file_follows_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    Report().save(tmp_path / "new.json")
    assert mode(tmp_path / "new.json") == mode(tmp_path / "plain")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_or_else_shuts_the_new_group_out(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch(0o640)
    os.chown(file, 1234, 5678)
    Report().save(file)
    assert (file.stat().st_uid, file.stat().st_gid, mode(file)) == (1234, 5678, 0o640)
    monkeypatch.setattr(os, "chown", lambda *_: None)
    Report().save(file)
    assert mode(file) == 0o600


def test_a_replaced_file_keeps_its_access_list(tmp_path):
    (file := tmp_path / "file").touch()
    # The owner and user 1234 may read, and the group may not, although the mode says so.
    entries = [(0x01, 6, -1), (0x02, 4, 1234), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(file, "system.posix_acl_access", access)
    except (OSError, AttributeError):
        pytest.skip("no access lists here")
    Report().save(file)
    assert os.getxattr(file, "system.posix_acl_access") == access


def test_a_link_stays_and_an_earlier_plan_stays_private(tmp_path):
    (tmp_path / "plan").touch(0o600)
    (link := tmp_path / "link").symlink_to("plan")
    plan_file.write(Plan(), link)
    assert link.is_symlink()
    assert plan_file.read(tmp_path / "plan") == Plan()
    assert (mode(link), mode(tmp_path / "link.old")) == (0o600, 0o600)


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    Report().save(pipe)
    assert b'"version"' in os.read(reader, 1000)
    os.close(reader)
    assert pipe.is_fifo()


def test_standard_output_is_written_to_also_where_it_is_a_file(capfd):
    Report().save("/dev/stdout")
    assert '"version"' in capfd.readouterr().out


def test_a_failure_leaves_the_old_file(tmp_path):
    (file := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(file) as partial:
        partial.write_text(str(1 / 0))
    assert (file.read_text(), list(tmp_path.iterdir())) == ("old", [file])
