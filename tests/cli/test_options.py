import os

import pytest
import typer

from tfspeed.cli import options
from tfspeed.report.record import Report


def test_two_outputs_cannot_share_a_file(tmp_path):
    (tmp_path / "sub").mkdir()
    with pytest.raises(typer.BadParameter, match="its own file"):
        options.checked_outputs(tmp_path / "out", tmp_path / "sub" / ".." / "out", True)


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(typer.BadParameter, match="a pipe or a device"):
        options.checked_outputs(tmp_path / "pipe", None, True)


def test_a_link_stays_and_its_file_is_written(tmp_path):
    (tmp_path / "link").symlink_to("out.json")
    assert options.checked_outputs(tmp_path / "link", None, True).deliver(Report())
    assert (tmp_path / "link").is_symlink()
    assert '"version"' in (tmp_path / "out.json").read_text()
