"""The schema and the encoding of the stored format."""

import dataclasses
import pickle

import pytest

import confint as ci
from confint._src.storage.schema import RECORD_TYPES, load_definition, parse_fields


@pytest.mark.parametrize("tag", RECORD_TYPES)
def test_schema_has_every_field_of_class(tag):
    record_type = RECORD_TYPES[tag]
    record_class = load_definition(record_type.class_path)
    if record_type.constructor:
        attributes = {field.name for field in dataclasses.fields(record_class)} - {"estimator"}  # stored by its name
    elif dataclasses.is_dataclass(record_class):
        attributes = {field.name for field in dataclasses.fields(record_class)}
    else:
        attributes = set(getattr(record_class, "_fields", ()))
    assert attributes <= {*parse_fields(record_type.fields).values(), *record_type.detached.split()}


def test_restore_rejects_later_format_version(sample_data):
    restore_result, [payload] = ci.mean("y", sample_data).__reduce__()
    with pytest.raises(ci.InferenceError, match="format version 99"):
        restore_result(payload | {"format_version": 99})


def test_labels_that_resemble_encoded_values_are_kept(sample_data):
    means = ci.mean(
        "y", sample_data.assign(label=[("record", index % 2) for index in range(len(sample_data))]), by="label"
    )
    assert pickle.loads(pickle.dumps(means)).to_frame().equals(means.to_frame())
