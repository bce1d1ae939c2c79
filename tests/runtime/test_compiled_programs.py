"""The folder in which JAX's compiled programs are kept."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfspeed.machine import cpu
from tfspeed.runtime.compiled_programs import CompiledPrograms


@pytest.fixture
def programs(tmp_path):
    made = CompiledPrograms(tmp_path / "jax", most_bytes=16_000)
    made.put("step", b"code")
    return made


def test_a_program_is_private_and_serves_only_its_kind_of_machine(programs, monkeypatch):
    [file] = programs.folder.iterdir()
    assert (programs.folder.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    assert CompiledPrograms(programs.folder).get("step") == b"code"
    monkeypatch.setattr(cpu, "features", lambda: {"another"})
    assert CompiledPrograms(programs.folder).get("step") is None


def test_a_damaged_program_is_compiled_again(programs):
    [file] = programs.folder.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert programs.get("step") is None
    programs.put("step", b"code")
    assert programs.get("step") == b"code"


@pytest.mark.parametrize("opened", ["folder", "file"])
def test_what_others_could_have_written_is_not_run(programs, opened):
    (programs.folder if opened == "folder" else next(programs.folder.iterdir())).chmod(0o777)
    assert programs.get("step") is None


def test_a_folder_that_cannot_be_made_costs_only_the_cache(tmp_path):
    (tmp_path / "file").touch()
    (programs := CompiledPrograms(tmp_path / "file" / "jax")).put("step", b"code")
    assert (programs.get("step"), programs.added) == (None, 0)


def test_those_used_longest_ago_make_room(programs):
    for number in range(40):
        programs.put(str(number), bytes(1000))
        for file in programs.folder.iterdir():
            os.utime(file, (0, file.stat().st_mtime - 10))
        assert programs.get("step") == b"code"
    programs.put("too large", bytes(3000))
    assert sum(file.stat().st_size for file in programs.folder.iterdir()) <= 16_000
    assert [programs.get(key) is None for key in ("0", "39", "too large")] == [True, False, True]


def test_several_writers_never_show_a_part_of_a_program(programs):
    def write_and_read(number):
        own = CompiledPrograms(programs.folder)
        own.put("step", bytes([number]) * 100_000)
        return len(set(found := own.get("step"))), len(found)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(24))) == {(1, 100_000)}
