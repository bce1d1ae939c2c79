import numpy as np
import pytest
import tensorflow as tf
from support.packs import assert_same, elements, of_every_kind

import tfspeed


def test_every_kind_of_tensor_comes_back_as_it_was(tmp_path):
    tfspeed.pack(of_every_kind(), tmp_path / "pack", shuffle=False)
    assert_same(tfspeed.load(tmp_path / "pack"), of_every_kind())


def test_a_dataset_of_unknown_length_and_rank_gets_a_length(tmp_path):
    dataset = tf.data.Dataset.from_generator(
        lambda: ([1] * n for n in range(4)), output_signature=tf.TensorSpec(None, tf.int32)
    )
    tfspeed.pack({"train": dataset, "test": dataset.take(1)}, tmp_path / "pack")
    assert len(tfspeed.load(tmp_path / "pack")) == 4
    assert sorted(row.tolist() for row in elements(tmp_path / "pack")) == [[], [1], [1, 1], [1, 1, 1]]
    assert len(elements(tmp_path / "pack", split="test")) == 1


def test_an_endless_dataset_is_refused(tmp_path):
    endless = tf.data.Dataset.range(3).repeat()
    for dataset in (endless, endless.filter(lambda n: n > 0).batch(2)):
        with pytest.raises(ValueError, match="never ends"):
            tfspeed.pack(dataset, tmp_path / "pack")


def test_a_sorted_source_is_mixed_across_shards_of_the_size_asked(tmp_path):
    tfspeed.pack(tf.data.Dataset.range(2000), tmp_path / "pack", shard_megabytes=0.01)
    shards = sorted((tmp_path / "pack").glob("*.tfrecord-*"))
    assert all(7_000 < shard.stat().st_size < 13_000 for shard in shards)
    for shard in shards:
        # As someone without tfspeed would read it.
        examples = map(tf.train.Example.FromString, tf.data.TFRecordDataset(str(shard)).as_numpy_iterator())
        numbers = [example.features.feature["value"].int64_list.value[0] for example in examples]
        assert 800 < np.mean(numbers[:100]) < 1200
    assert sorted(elements(tmp_path / "pack")) == list(range(2000))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_come_back_row_by_row(tmp_path, save):
    grid = np.arange(30).reshape(5, 3, 2)
    arrays = {
        "columns_first": np.asfortranarray(grid / 7),
        "big_endian": grid.astype(">i4"),
        "flags": grid % 3 == 0,
        "names": np.array(["a", "é", "", "犬", "e"]),
    }
    save(tmp_path / "a.npz", **arrays)
    tfspeed.pack(tmp_path / "a.npz", tmp_path / "pack", shuffle=False)
    [batch] = elements(tmp_path / "pack", batch_size=5)
    assert [name.decode() for name in batch.pop("names")] == arrays.pop("names").tolist()
    np.testing.assert_equal(batch, arrays)


def test_arrays_named_as_keras_names_them_become_splits_of_pairs(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        x_train=[1.5, 2.5],
        y_train=[0, 1],
        x_test=[3.5],
        y_test=[1],
        classes=["no", "yes"],
    )
    tfspeed.pack(tmp_path / "a.npz", tmp_path / "pack")
    assert sorted(elements(tmp_path / "pack")) == [(1.5, 0), (2.5, 1)]
    assert elements(tmp_path / "pack", split="test") == [(3.5, 1)]
    assert tfspeed.load(tmp_path / "pack").class_names == ["no", "yes"]


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"n": [0, 1, 2], "classes": ["a", "b", "a"]}, {}),
        ({"x": [0.5, 1.5], "class_names": ["a", "b"]}, {}),
        ({"n": [0, 1], "classes": ["a", "b"]}, {"class_names": "none"}),
        ({"classes": ["a", "b"]}, {}),
        ({"min_val": [1, 2], "max_val": [3, 4]}, {}),
        ({"p_val": [0.1], "is_test": [True]}, {}),
        ({f"a {t}/é": np.array([0, np.iinfo(t).max], t) for t in ("u1", "u2", "u4", ">u8", "i1", "i8")}, {}),
        ({t: np.array([np.finfo(t).tiny, np.finfo(t).max], t) for t in ("f2", ">f4", "f8", "c8", "c16")}, {}),
    ],
)
def test_an_array_is_a_column_whatever_its_name_and_type(tmp_path, arrays, options):
    np.savez(tmp_path / "a.npz", **arrays)
    tfspeed.pack(tmp_path / "a.npz", tmp_path / "pack", shuffle=False, **options)
    [batch] = elements(tmp_path / "pack", batch_size=5)
    found = {name: (a.astype(str) if a.dtype == object else a).tolist() for name, a in batch.items()}
    assert found == {name: np.asarray(array).tolist() for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("names", "options"), [([b"a", b"b"], {}), (["a", "b", "c"], {"class_names": "classes"})]
)
def test_an_array_can_name_the_classes(tmp_path, names, options):
    np.savez(tmp_path / "a.npz", x=np.eye(3), y=[0, 1, 1], classes=names)
    tfspeed.pack(tmp_path / "a.npz", tmp_path / "pack", **options)
    assert tfspeed.load(tmp_path / "pack").class_names == ["a", "b", "c"][: len(names)]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": [1, 2], "y": [1]}, {}, "x has 2, y has 1"),
        ({"x": np.array([{}, {}])}, {}, "Python objects"),
        ({"x": np.array(["2024-01-01"], "datetime64[D]")}, {}, "x holds datetime64"),
        ({"y": [0, 1], "classes": ["a", "b"]}, {}, "--class-names none or --class-names classes"),
        ({"x": [1]}, {"resize": 8}, "--resize does not apply"),
        ({"x": [1], "z": [1]}, {"label": "y"}, "not one of: x, z"),
    ],
)
def test_unfit_arrays_are_refused(tmp_path, arrays, options, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        tfspeed.pack(tmp_path / "a.npz", tmp_path / "pack", **options)
    assert not (tmp_path / "pack").exists()
