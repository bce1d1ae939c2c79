"""Read a dataset that TensorFlow Datasets has already built on this disk."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tfspeed.records.format.manifest import Field, PackError, Structure
from tfspeed.records.format.tfds_files import INFO
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import (
    PackSource,
    fingerprint,
    image_field,
    is_mask_name,
    mask_notes,
    match_name,
    structure_of,
)


def find_built_dataset(folder: Path) -> Path | None:
    """Return the dataset's folder, given that or one above it: NAME/VERSION or NAME/CONFIG/VERSION."""
    if (folder / INFO).is_file() and (folder / "features.json").is_file():
        return folder
    versions = [path for pattern in ("*.*.*/", "*/*.*.*/") for path in folder.glob(pattern)]
    found = sorted(path for path in versions if (path / INFO).is_file())
    if len(found) > 1:
        raise PackError(f"{folder} holds several TFDS datasets. Name one: {', '.join(map(str, found[:10]))}.")
    return found[0] if found else None


def read_tfds(folder: Path, options: Options) -> PackSource:
    options.allow_only("a TFDS dataset", "resize", "quality", "label")
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise PackError(f"{folder} is a TFDS dataset: pip install tensorflow-datasets ({error}).") from None
    from tfspeed.records.sources.datasets import flatten_dataset, split_of

    try:
        # Unlike tfds.load and tfds.builder, this looks nothing up on the network.
        builder = tfds.builder_from_directory(folder)
        features = builder.info.features
        named = dict(features.items()) if isinstance(features, tfds.features.FeaturesDict) else {}
        image_fields = {
            name: image_field(name, feature.shape[-1], _is_mask(name, feature))
            for name, feature in named.items()
            if type(feature) is tfds.features.Image
            and feature.np_dtype == "uint8"
            and feature.shape[-1] in (1, 3)
        }
        splits = {
            str(split): builder.as_dataset(
                split,
                decoders={name: tfds.decode.SkipDecoding() for name in image_fields},
                read_config=tfds.ReadConfig(try_autocache=False, interleave_cycle_length=1),
            )
            for split, info in builder.info.splits.items()
            if info.num_examples
        }
    except (AssertionError, NotImplementedError, RuntimeError, ValueError) as error:
        raise PackError(f"TFDS cannot read {folder}: {error}") from None
    if not splits:
        raise PackError(f"{folder} holds no examples.")
    if options.resize and not image_fields:
        raise PackError(f"--resize does not apply to {folder}, which has no 8-bit grey or RGB images.")

    def with_feature_info(field: Field) -> Field:
        if isinstance(feature := named.get(field.name), tfds.features.ClassLabel) and feature.num_classes:
            return replace(field, class_names=tuple(feature.names))
        return image_fields.get(field.name, field)

    structure, plain, _ = flatten_dataset(next(iter(splits.values())))
    fields = tuple(map(with_feature_info, plain))
    if options.label:
        names = [field.name for field in fields]
        structure = structure_of(names, match_name(options.label, names))
    elif builder.info.supervised_keys and named:
        structure = _supervised_structure(builder.info.supervised_keys, structure["dict"])
    labels = [field for field in fields if field.class_names]
    target = structure.get("tuple", [None])[-1] if isinstance(structure, dict) else None
    labels = [field for field in labels if field.name == target or len(labels) == 1]
    return PackSource(
        fields,
        structure,
        {name: split_of(dataset) for name, dataset in splits.items()},
        fingerprint(sorted(folder.iterdir())),
        labels[0].class_names if labels else (),
        mask_notes(image_fields.values()) if options.resize else [],
        turn_upright=False,  # TFDS ignores EXIF data, and its boxes and masks are drawn accordingly
    )


def _is_mask(name: str, feature: Any) -> bool:
    return bool(feature.to_json_content().use_colormap or is_mask_name(name))


def _supervised_structure(keys: Any, features: dict[str, Structure]) -> Structure:
    if isinstance(keys, str):
        return features[keys]
    if isinstance(keys, dict):
        return {"dict": {name: _supervised_structure(key, features) for name, key in keys.items()}}
    return {"tuple": [_supervised_structure(key, features) for key in keys]}
