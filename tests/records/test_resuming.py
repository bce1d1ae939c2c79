import itertools
import os
import shutil
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from support.packs import elements, numbered_pictures, picture

import tfspeed
from tfspeed.records.sources.options import Options
from tfspeed.records.writing import shards, workspace

pytestmark = pytest.mark.filterwarnings("ignore:tfspeed")
SMALL_SHARDS = {"shard_megabytes": 0.0004}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def stopping(monkeypatch):
    """Runs a job until just before its nth step on disk. Gives its result, or None if it was stopped."""
    monkeypatch.setattr(shards, "SAVE_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def stopping(steps, job):
        counter = itertools.count()

        def counted(function):
            def step(*arguments):
                if next(counter) == steps:
                    raise KeyboardInterrupt
                return function(*arguments)

            return step

        with monkeypatch.context() as patch:
            for name in ("replace", "link"):
                patch.setattr(os, name, counted(getattr(os, name)))
            try:
                return job()
            except KeyboardInterrupt:
                return None

    return stopping


@pytest.mark.parametrize("kind", ["folder", "arrays", "table"])
def test_stopped_at_any_step_it_resumes_to_the_same_bytes(tmp_path, stopping, kind):
    if kind == "folder":
        source = numbered_pictures(tmp_path / "source", 8)
        (source / "a" / "empty.png").touch()
    elif kind == "arrays":
        np.savez(source := tmp_path / "a.npz", x_train=np.eye(9), x_test=np.eye(9)[:2])
    else:
        (source := tmp_path / "a.csv").write_text(
            "n,text\n" + "".join(f"{n},{'x' * 80}\nn,text\n" for n in range(7))
        )
    tfspeed.pack(source, tmp_path / "whole", **SMALL_SHARDS)
    assert len(list((tmp_path / "whole").glob("*.tfrecord-*"))) > 1
    resumed = []
    for steps in itertools.count():
        folder = tmp_path / str(steps)
        if stopping(steps, lambda folder=folder: tfspeed.pack(source, folder, **SMALL_SHARDS)):
            break
        with pytest.raises(ValueError, match="is unfinished"):
            tfspeed.load(folder)
        resumed.append(tfspeed.pack(source, folder, **SMALL_SHARDS).parts[0].resumed_after)
        assert contents(folder) == contents(tmp_path / "whole"), steps
    assert resumed[:3] == [0, 1, 2]
    assert resumed == sorted(resumed)


def test_a_source_that_changed_meanwhile_is_packed_afresh(tmp_path, stopping):
    source = numbered_pictures(tmp_path / "source", 8)
    assert not stopping(6, lambda: tfspeed.pack(source, tmp_path / "pack"))
    picture(source / "a" / "new.png", (8, 0, 0))
    assert tfspeed.pack(source, tmp_path / "pack").parts[0].resumed_after == 0
    assert sorted(image.max() for image, _ in elements(tmp_path / "pack")) == list(range(9))


def test_a_dataset_that_may_come_in_another_order_is_read_again(tmp_path, stopping):
    dataset = tf.data.Dataset.range(20).shuffle(20, seed=1)
    assert not stopping(10, lambda: tfspeed.pack(dataset, tmp_path / "pack"))
    tfspeed.pack(dataset, tmp_path / "pack")
    assert sorted(elements(tmp_path / "pack")) == list(range(20))


def test_a_pack_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path, stopping):
    source, folder = numbered_pictures(tmp_path / "source", 8), tmp_path / "pack"
    tfspeed.pack(source, folder, **SMALL_SHARDS)
    assert tfspeed.pack(source, folder, **SMALL_SHARDS).parts[0].already_packed
    with pytest.raises(ValueError, match="--overwrite"):
        tfspeed.pack(source, folder, channels=1)
    assert not stopping(5, lambda: tfspeed.pack(source, folder, channels=1, overwrite=True))
    assert elements(folder, verify=True)[0][0].shape == (8, 12, 3)
    tfspeed.pack(source, folder, channels=1, overwrite=True)
    tfspeed.pack(source, tmp_path / "fresh", channels=1)
    assert contents(folder) == contents(tmp_path / "fresh")


THEIRS = dict.fromkeys(("my.labels.txt", "data-mine.tfrecord-00000-of-00001", "kind.labels.txt"), b"mine")


@pytest.fixture
def shared_folder(tmp_path):
    """A pack with the label `name`, among files of the user's own."""
    (tmp_path / "a.csv").write_text("name,kind,size,n\n" + "a,b,c,1\n" * 40)
    tfspeed.pack(tmp_path / "a.csv", tmp_path / "pack", label="name", **SMALL_SHARDS)
    for name, content in THEIRS.items():
        (tmp_path / "pack" / name).write_bytes(content)
    return tmp_path / "pack"


def test_overwriting_removes_the_old_packs_files_and_no_others(
    tmp_path, shared_folder, stopping, monkeypatch
):
    monkeypatch.setattr(shards, "SAVE_SECONDS", 1000)
    tfspeed.pack(tmp_path / "a.csv", tmp_path / "fresh")
    for steps in itertools.count():
        folder = shutil.copytree(shared_folder, tmp_path / str(steps))
        done = stopping(
            steps, partial(tfspeed.pack, tmp_path / "a.csv", folder, label="size", overwrite=True)
        )
        tfspeed.pack(tmp_path / "a.csv", folder, overwrite=True)
        assert contents(folder) == contents(tmp_path / "fresh") | THEIRS, steps
        if done:
            break
    assert steps > 5


def test_overwriting_stops_at_a_file_that_may_be_the_users(tmp_path, shared_folder):
    before = contents(shared_folder)
    with pytest.raises(ValueError, match=r"kind\.labels\.txt is no part of the old pack"):
        tfspeed.pack(tmp_path / "a.csv", shared_folder, label="kind", overwrite=True)
    shutil.rmtree(shared_folder / ".unfinished")
    assert contents(shared_folder) == before
    (shared_folder / "manifest.json").write_bytes(before["manifest.json"][:99])
    with pytest.raises(ValueError, match="Nothing else tells the pack's files from yours"):
        tfspeed.pack(tmp_path / "a.csv", shared_folder, overwrite=True)
    assert contents(shared_folder).keys() == before.keys()


def test_notes_may_have_later_keys_and_a_damaged_one_is_named(tmp_path):
    (numbered_pictures(tmp_path / "source", 1) / "a" / "empty.png").touch()
    again = partial(tfspeed.pack, tmp_path / "source", tmp_path / "pack")
    again()
    notes = tmp_path / "pack" / "notes.jsonl"
    notes.write_text(notes.read_text().replace("{", '{"later": 1, '))
    assert again().parts[0].left_out == 1
    notes.write_text(notes.read_text()[:20])
    with pytest.raises(ValueError, match=r"notes\.jsonl, line 1, is damaged"):
        again()


def test_the_recipe_of_a_stored_pack_does_not_change_with_options_that_it_did_not_use():
    assert ascii(Options().recipe_parts()) == (
        "(Options(resize=None, channels=3, quality=90, targets=None, masks=None, label=None, images=None, "
        "header=None, columns=(), decimal=None, encoding=None, shard_megabytes=100, shuffle=True, seed=0),)"
    )
    assert ascii(Options(quotes="text").recipe_parts()) != ascii(Options().recipe_parts())


def test_folders_that_are_not_ours_to_write_are_refused(tmp_path):
    source = numbered_pictures(tmp_path / "source", 2)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "manifest.json").write_text("{}")
    (tmp_path / "busy").mkdir()
    refusals = {"theirs": "holds other files", "source/pack": "outside its source", "busy": "Another tfspeed"}
    with workspace.locked(tmp_path / "busy"):
        for name, message in refusals.items():
            with pytest.raises(ValueError, match=message):
                tfspeed.pack(source, tmp_path / name, overwrite=True)
    assert contents(tmp_path / "theirs") == {"manifest.json": b"{}"}
