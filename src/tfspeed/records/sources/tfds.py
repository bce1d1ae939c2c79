"""A dataset that TensorFlow Datasets has already built on this disk."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tfspeed.records.manifest import Field, PackError, Structure
from tfspeed.records.options import Options
from tfspeed.records.sources.source import (
    PackSource,
    identity_of,
    image_field,
    mask_notes,
    named_label,
    names_a_mask,
    structure_of,
)
from tfspeed.records.tfds_files import INFO


def built_in(folder: Path) -> Path | None:
    """TFDS keeps a dataset in NAME/VERSION or NAME/CONFIG/VERSION, and any of those folders may be named."""
    if (folder / INFO).is_file() and (folder / "features.json").is_file():
        return folder
    versions = [path for pattern in ("*.*.*/", "*/*.*.*/") for path in folder.glob(pattern)]
    found = sorted(path for path in versions if (path / INFO).is_file())
    if len(found) > 1:
        raise PackError(f"{folder} holds several TFDS datasets. Name one: {', '.join(map(str, found[:10]))}.")
    return found[0] if found else None


def tfds_dataset(folder: Path, options: Options) -> PackSource:
    options.allow_only("a TFDS dataset", "resize", "quality", "label")
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise PackError(f"{folder} is a TFDS dataset: pip install tensorflow-datasets ({error}).") from None
    from tfspeed.records.sources.datasets import flattened, split_of

    try:
        # Unlike tfds.load and tfds.builder, this looks nothing up on the network.
        builder = tfds.builder_from_directory(folder)
        features = builder.info.features
        named = dict(features.items()) if isinstance(features, tfds.features.FeaturesDict) else {}
        pictures = {
            name: image_field(name, feature.shape[-1], _is_mask(name, feature))
            for name, feature in named.items()
            if type(feature) is tfds.features.Image
            and feature.np_dtype == "uint8"
            and feature.shape[-1] in (1, 3)
        }
        splits = {
            str(split): builder.as_dataset(
                split,
                decoders={name: tfds.decode.SkipDecoding() for name in pictures},
                read_config=tfds.ReadConfig(try_autocache=False, interleave_cycle_length=1),
            )
            for split, info in builder.info.splits.items()
            if info.num_examples
        }
    except (AssertionError, NotImplementedError, RuntimeError, ValueError) as error:
        raise PackError(f"TFDS cannot read {folder}: {error}") from None
    if not splits:
        raise PackError(f"{folder} holds no examples.")
    if options.resize and not pictures:
        raise PackError(f"--resize does not apply to {folder}, which has no 8-bit grey or RGB images.")

    def described(field: Field) -> Field:
        if isinstance(feature := named.get(field.name), tfds.features.ClassLabel) and feature.num_classes:
            return replace(field, class_names=tuple(feature.names))
        return pictures.get(field.name, field)

    structure, plain, _ = flattened(next(iter(splits.values())))
    fields = tuple(map(described, plain))
    if options.label:
        names = [field.name for field in fields]
        structure = structure_of(names, named_label(options.label, names))
    elif builder.info.supervised_keys and named:
        structure = _supervised(builder.info.supervised_keys, structure["dict"])
    labels = [field for field in fields if field.class_names]
    target = structure.get("tuple", [None])[-1] if isinstance(structure, dict) else None
    labels = [field for field in labels if field.name == target or len(labels) == 1]
    return PackSource(
        fields,
        structure,
        {name: split_of(dataset) for name, dataset in splits.items()},
        identity_of(sorted(folder.iterdir())),
        labels[0].class_names if labels else (),
        mask_notes(pictures.values()) if options.resize else [],
        turn_upright=False,  # TFDS ignores EXIF data, and its boxes and masks are drawn accordingly
    )


def _is_mask(name: str, feature: Any) -> bool:
    return bool(feature.to_json_content().use_colormap or names_a_mask(name))


def _supervised(keys: Any, features: dict[str, Structure]) -> Structure:
    if isinstance(keys, str):
        return features[keys]
    if isinstance(keys, dict):
        return {"dict": {name: _supervised(key, features) for name, key in keys.items()}}
    return {"tuple": [_supervised(key, features) for key in keys]}
