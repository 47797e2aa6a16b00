from types import SimpleNamespace

import pytest

from derec_spark.config.sections import OutputConfig
from derec_spark.output.overlaps import has_overlap, is_source_location, reject_overlapping_inputs
from simpro_spark.errors import InputError


@pytest.mark.parametrize(
    ("input_location", "output_location"),
    [
        ("runs/1/synthetic/a", "runs/1"),
        ("runs/*", "runs/new"),
        ("runs/{old,ne?}", "runs/new/out"),
        ("runs/[^x]*", "runs/new"),
        ("runs/[1]", "runs/[1]/out"),
        ("s3://bucket/out/synthetic/a", "s3a://bucket/out"),
        ("hdfs://namenode:8020/out/synthetic/a", "hdfs:///out"),
    ],
)
def test_overlapping_locations_are_rejected(input_location, output_location):
    assert has_overlap(input_location, output_location)
    with pytest.raises(InputError, match="Choose another"):
        reject_overlapping_inputs(OutputConfig(out=output_location), [input_location])


@pytest.mark.parametrize(
    ("input_location", "output_location"),
    [
        ("runs/10/synthetic/a", "runs/1"),
        ("data/*.csv", "data/out"),
        ("*/a.csv", "out"),
        ("s3://other/out/a", "s3a://bucket/out"),
        ("gs://bucket/out/a", "s3a://bucket/out"),
    ],
)
def test_separate_locations_are_accepted(input_location, output_location):
    assert not has_overlap(input_location, output_location)
    reject_overlapping_inputs(OutputConfig(out=output_location), [input_location])


@pytest.mark.parametrize(
    ("input_file", "output_location", "expected"),
    [
        ("hdfs://namenode:8020/data/out/synthetic/a/part-0.csv", "hdfs:///data/out", True),
        ("hdfs://namenode:8020/data/out2/part-0.csv", "hdfs:///data/out", False),
        ("s3://bucket/my%20out/part-0.csv", "s3a://bucket/my out", True),
        ("file:///data/50%2525%20%231/part-0.csv", "/data/50%25 #1", True),
        ("file:/data/my%20out/part-0.csv", "/data/my out", True),
    ],
)
def test_input_files_are_compared_with_the_output(input_file, output_location, expected):
    assert is_source_location(output_location, SimpleNamespace(inputFiles=lambda: [input_file])) == expected
