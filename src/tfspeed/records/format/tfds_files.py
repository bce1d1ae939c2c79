"""Make the files that let `tfds.builder_from_directory` open a pack. That needs no TFDS."""

import json
from typing import Any

from tfspeed.records.format.manifest import Field, Manifest, Shape, Structure

INFO = "dataset_info.json"
_NAME = "data"
_FEATURES = "tensorflow_datasets.core.features"


def shard_name(split: str, number: int, count: int) -> str:
    return f"{_NAME}-{split}.tfrecord-{number:05}-of-{count:05}"


def contents(manifest: Manifest) -> dict[str, str]:
    """Return the text of each file, by its name."""
    features = _features_dict({field.name: _feature(field) for field in manifest.fields})
    files = {INFO: json.dumps(_info(manifest), indent=2), "features.json": json.dumps(features, indent=2)}
    for field in manifest.fields:
        # TFDS reads one name a line and strips it. Where that would change them, it gets only their number.
        names, file = field.class_names, f"{field.name.replace('/', '.')}.labels.txt"
        fits = file.isprintable() and len(file.encode()) < 250 and "\\" not in file
        if names and fits and all(name.splitlines() == [name.strip()] for name in names):
            files[file] = "\n".join(names)
    return files


def _info(manifest: Manifest) -> dict[str, Any]:
    splits = [
        {
            "name": name,
            "numBytes": sum(shard.bytes for shard in split.shards),
            "shardLengths": [shard.examples for shard in split.shards],
        }
        for name, split in manifest.splits.items()
    ]
    info: dict[str, Any] = {"name": _NAME, "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    keys = _supervised_keys(manifest.structure) or {}
    if "tuple" in keys and len(keys["tuple"]["items"]) in (2, 3):
        info["supervisedKeys"] = keys
    return info


def _features_dict(features: dict[str, Any]) -> dict[str, Any]:
    kind = f"{_FEATURES}.features_dict.FeaturesDict"
    return {"pythonClassName": kind, "featuresDict": {"features": features}}


def _shape(shape: Shape) -> dict[str, Any]:
    return {"dimensions": [-1 if size is None else size for size in shape]}


def _tensor(dtype: str, shape: Shape, raw: bool = False) -> dict[str, Any]:
    tensor = {"shape": _shape(shape), "dtype": dtype, "encoding": "bytes" if raw else "none"}
    return {"pythonClassName": f"{_FEATURES}.tensor_feature.Tensor", "tensor": tensor}


def _feature(field: Field) -> dict[str, Any]:
    shape, raw = field.shape, field.encoding == "raw"
    if shape is None or (field.stores_shape and not (raw and shape.count(None) > 1)):
        # TFDS has no feature for these, so it gives the flat values and their shape.
        return _features_dict(
            {"value": _tensor(field.dtype, (None,), raw), "shape": _tensor("int64", (None,))}
        )
    if field.encoding == "image":
        image = {"shape": _shape(shape), "dtype": field.dtype}
        return {"pythonClassName": f"{_FEATURES}.image_feature.Image", "image": image}
    if field.class_names:
        label = {"numClasses": len(field.class_names)}
        return {"pythonClassName": f"{_FEATURES}.class_label_feature.ClassLabel", "classLabel": label}
    return _tensor(field.dtype, shape, raw)


def _supervised_keys(structure: Structure) -> dict[str, Any] | None:
    """Return the structure as TFDS's supervised keys, or None if they cannot express it."""
    match structure:
        case str():
            return {"featureKey": structure}
        case {"tuple": items} if all(inner := [_supervised_keys(item) for item in items]):
            return {"tuple": {"items": inner}}
        case {"dict": items} if all(inner := [_supervised_keys(item) for item in items.values()]):
            return {"dict": {"dict": dict(zip(items, inner, strict=True))}}
    return None
