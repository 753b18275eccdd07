"""All table, column and file types give equal results or raise an error that names the cause."""

import datetime
import gzip
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import assert_results_equal, make_sample_data

import confint as ci

FORMULA = "y ~ x + c"
OPTIONS = {"cluster": "g", "weights": "w", "by": "arm"}


@pytest.fixture
def incomplete_data():
    data = make_sample_data(200)
    for row, column in enumerate(["y", "x", "c", "g", "w", "arm"]):
        data[column] = data[column].mask(data.index == row)
    return data


@pytest.mark.parametrize(
    "convert",
    [
        lambda data: data.convert_dtypes(),
        lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
        lambda data: data.astype(object),
        lambda data: data.astype({"c": "category", "g": "category", "arm": "category"}),
        lambda data: data.set_axis(["row"] * len(data)),
        lambda data: pl.from_pandas(data),
        lambda data: pl.from_pandas(data).cast({"c": pl.Categorical, "g": pl.Int8}),
        lambda data: pl.from_pandas(data).lazy(),
        lambda data: pa.Table.from_pandas(data),
        lambda data: pa.concat_tables(
            [pa.Table.from_pandas(data[:50]), pa.Table.from_pandas(data[50:])], promote_options="default"
        ),
        lambda data: {name: data[name].to_numpy() for name in data},
        lambda data: {name: data[name].tolist() for name in data},
        lambda data: {name: data[name].sample(frac=1, random_state=seed) for seed, name in enumerate(data)},
        lambda data: data.to_records(),
    ],
)
def test_table_types_give_equal_results(incomplete_data, convert):
    actual = ci.ols(FORMULA, convert(incomplete_data), **OPTIONS)
    expected = ci.ols(FORMULA, incomplete_data.dropna(), **OPTIONS)
    assert_results_equal(actual, expected)
    assert (actual.terms, actual.n) == (expected.terms, 194)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "g", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "O"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_array_dtypes_and_orders_give_equal_results(sample_data, dtype, order, blocks):
    x = sample_data[["g", "k", "b"]].to_numpy(float)
    assert_results_equal(
        ci.ols(sample_data.y.to_numpy()[::-1], np.array(x, dtype, order=order)[::-1]),
        ci.ols("y ~ g + k + b", sample_data),
    )


def test_array_input_term_names_and_intercept(sample_data):
    assert ci.ols(sample_data.y, sample_data[["x", "c"]]).terms == ("Intercept", "x", "c[T.north]", "c[T.south]")
    assert ci.ols(sample_data.y, sample_data[["x", "z"]].to_numpy(), intercept=False).terms == ("x0", "x1")
    assert ci.logit(sample_data.b, sample_data[["x", "g"]], cluster="g").terms == ("Intercept", "x")
    assert_results_equal(ci.ols(sample_data.y, sample_data.x), ci.ols("y ~ x", sample_data))


def test_date_decimal_and_masked_columns_are_supported(sample_data):
    expected = ci.ols("y ~ k", sample_data, cluster="g")
    days = [datetime.date(2020, 1, 1 + cluster_id) for cluster_id in sample_data.g]
    for cluster in (
        days,
        pl.Series(days),
        pd.to_datetime(days),
        sample_data.g + 2**62,
        sample_data.g / 7,
        [f"{cluster_id:03}" for cluster_id in sample_data.g],
    ):
        assert_results_equal(ci.ols("y ~ k", sample_data, cluster=cluster), expected)
    decimals = [Decimal(value) for value in sample_data.k]
    for column in (decimals, pl.Series(decimals)):
        assert_results_equal(ci.ols("y ~ k", {"y": sample_data.y, "k": column}, cluster=sample_data.g), expected)
    assert_results_equal(
        ci.mean(np.ma.masked_array(sample_data.y, sample_data.b)), ci.mean(sample_data.y[sample_data.b == 0])
    )
    assert_results_equal(ci.proportion(pd.array([True, None, False, True], "boolean")), ci.proportion(successes=2, n=3))


def test_declared_level_order_is_preserved_without_unused_levels(sample_data):
    order = ["west", "south", "north", "east"]
    ordered = sample_data.assign(c=pd.Categorical(sample_data.c, order, ordered=True))
    for table in (ordered, pl.from_pandas(sample_data).cast({"c": pl.Enum(order)}), pa.Table.from_pandas(ordered)):
        assert ci.ols("y ~ c", table).terms == ("Intercept", "c[T.north]", "c[T.east]")


def test_series_aligns_by_index_or_is_rejected(sample_data):
    shuffled = sample_data.sample(frac=1, random_state=0)
    expected = ci.ols("y ~ x", sample_data, cluster="g", weights="w")
    assert_results_equal(ci.ols("y ~ x", sample_data, cluster=shuffled.g, weights=shuffled.w), expected)
    assert_results_equal(ci.ols(shuffled.y, sample_data[["x"]], cluster=sample_data.g, weights=shuffled.w), expected)
    assert_results_equal(
        ci.ols(shuffled.y, shuffled.x.to_numpy(), cluster=sample_data.g, weights=sample_data.w), expected
    )
    assert_results_equal(
        ci.ols("y ~ x", sample_data[10:], cluster=sample_data.g), ci.ols("y ~ x", sample_data[10:], cluster="g")
    )
    for table, cluster in [(sample_data, sample_data.g[1:]), (pl.from_pandas(sample_data), shuffled.g)]:
        with pytest.raises(ci.InferenceError, match="index"):
            ci.ols("y ~ x", table, cluster=cluster)


def test_to_frame_returns_input_frame_type(sample_data):
    for table in (sample_data, pl.from_pandas(sample_data), pa.Table.from_pandas(sample_data)):
        assert type(ci.mean("y", table, by="c").to_frame()) is type(table)
    assert type(ci.mean(pl.Series(sample_data.y)).to_frame()) is pl.DataFrame


def test_input_data_is_not_mutated(incomplete_data):
    original = incomplete_data.copy(deep=True)
    ci.ols(FORMULA, incomplete_data, counts="k", **OPTIONS)
    pd.testing.assert_frame_equal(incomplete_data, original)


@pytest.mark.parametrize(
    "format_csv",
    [
        lambda data: data.to_csv(),
        lambda data: data.to_csv(index=False, na_rep="NA", lineterminator="\r\n"),
        lambda data: data.to_csv(index=False, sep="\t"),
        lambda data: data.assign(**{"a\nnote": "one\ntwo\nthree"}).to_csv(index=False, sep=";"),
        lambda data: "Sales, 2020\n" + data.to_csv(index=False),
        lambda data: data.to_csv(index=False, lineterminator="\r"),
        lambda data: data.to_csv(index=False) + ",,,,,,,,\n  \n\n",
        lambda data: data.to_csv(index=False, sep=";", decimal=","),
        lambda data: data.to_csv(index=False, quoting=1),
        lambda data: data.to_csv(index=False).replace(",", " , "),
        lambda data: "\ufeff" + data.to_csv(index=False),
        lambda data: "Survey of 2020\n\n" + data.to_csv(index=False),
        lambda data: "Survey of 2020,,,,,,,,\n,,,,,,,,\n" + data.to_csv(index=False),
        lambda data: data.to_csv(index=False).replace("\n", "\n\n"),
    ],
)
def test_csv_dialects_match_dataframe(incomplete_data, tmp_path, format_csv):
    (tmp_path / "data.csv").write_bytes(format_csv(incomplete_data).encode())
    actual = ci.ols(FORMULA, tmp_path / "data.csv", **OPTIONS)
    expected = ci.ols(FORMULA, incomplete_data, **OPTIONS)
    assert_results_equal(actual, expected)
    assert "194 rows used; 6 dropped" in str(actual)


def test_parquet_gzip_and_globs_match_dataframe(incomplete_data, tmp_path):
    for index, partition in enumerate([incomplete_data[:90], incomplete_data[90:]]):
        partition.to_parquet(tmp_path / f"{index}.parquet", index=False)
        partition.to_csv(tmp_path / f"{index}.csv", index=False)
    (tmp_path / "all [1].csv.gz").write_bytes(gzip.compress(incomplete_data.to_csv().encode()))
    for name in ("*.parquet", "?.csv", "all [1].csv.gz"):
        assert_results_equal(
            ci.ols(FORMULA, str(tmp_path / name), **OPTIONS), ci.ols(FORMULA, incomplete_data, **OPTIONS)
        )


def test_csv_labels_are_preserved_verbatim(tmp_path):
    (tmp_path / "t.csv").write_text("y,id,n,dose\n1,007,10,None\n2,007,10,None\n3,7,9,Low\n5,7,9,Low\n")
    assert ci.mean("y", tmp_path / "t.csv", by="id").to_frame().id.tolist() == ["007", "7"]
    assert ci.mean("y", tmp_path / "t.csv", by="n").to_frame().n.tolist() == [9, 10]
    assert ci.ols("y ~ dose", tmp_path / "t.csv").terms == ("Intercept", "dose[T.None]")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"y,x\n", "no rows"),
        (b"y,x\n1,2\n2,n/a\n4,5\n3,1\n", "row 2 holds 'n/a'"),
        (b'y,x\n1,"1,234"\n2,3\n4,5\n3,1\n', "'1,234'"),
        (b"y;x\n1;1,234\n2;3\n4;5\n3;1\n", "'1,234'"),
        (b"y,x,z\n1,2,3\n2,1,234,4\n4,5,6\n3,1,7\n", "Line 3 .* 4 fields"),
        (b"y,x,z\n1,2,3\n2,4\n4,5,6\n3,1,7\n", "Line 3 .* 2 fields"),
        (b"id,y,x\na,1,2\nb,2,5\nc,4,1\nTotal,7,8\n", "labelled 'Total'"),
        (b"y;x\n1;1.200\n2;950\n4;2.400\n3;870\n", "thousands"),
        (b'z,y,x\n"a\nb",9\n1,5,4\n3,4,5\n', "Line 2 .* 2 fields"),
        (b"y,x,x\n1,2,3\n", "Several columns are named 'x'"),
        (b"y,x\n1,caf\xe9\n2,b\n", "UTF-8"),
    ],
)
def test_malformed_csv_error_names_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ci.InferenceError, match=message):
        ci.ols("y ~ x", tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 95}, "level=0.95"),
        ({"side": "left"}, "side 'left'"),
        ({"null": np.nan}, "null"),
        ({"vcov": "HC9"}, "vcov 'HC9'"),
        ({"vcov": "CR1"}, "needs cluster="),
        ({"vcov": "HC1", "cluster": "g"}, "cannot be used with cluster="),
        ({"cluster": "G"}, "Did you mean 'g'"),
        ({"cluster": np.arange(59)}, "59 values"),
        ({"by": pl.Series("x", np.arange(99) % 2)}, "99 values"),
        ({"df": 0}, "positive"),
        ({"df": "satterthwaite", "vcov": "classical"}, "other covariances"),
        ({"weights": "z"}, "0 or more"),
        ({"weights": "c"}, "labels"),
        ({"weights": np.zeros(60)}, "No row is left"),
        ({"counts": "w"}, "whole numbers"),
        ({"intercept": False}, r"0 \+"),
    ],
)
def test_ols_rejects_invalid_options(sample_data, options, message):
    with pytest.raises(ci.InferenceError, match=message):
        ci.ols("y ~ x", sample_data, **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("nowhere.csv", "No file matches"),
        (None, "missing"),
        ({"y": [1, 2, 3], "x": [1, 2]}, "2 values"),
        ({"y": [1, 2, 3], "x": [1, "n/a", 2]}, "mixes types"),
        ({"y": [1, 2, 3], "x": [1j, 2, 3]}, "not a real number"),
        ({"y": [1, 2, 3], "x": pd.date_range("2020", periods=3)}, "days since"),
        ({"y": [1, 2, 3], "x": pl.Series([[1], [2], [3]])}, "one number or label"),
        (pd.DataFrame(np.eye(3), columns=["y", "x", "x"]), "Several columns"),
    ],
)
def test_ols_rejects_invalid_data(data, message):
    with pytest.raises(ci.InferenceError, match=message):
        ci.ols("y ~ x", data)


def test_pandas_arrow_dictionary_is_categorical():
    data = make_sample_data()
    dictionary_encoded = data.assign(
        c=data.c.astype(object).astype(pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string())))
    )
    assert_results_equal(ci.ols("y ~ x + c", dictionary_encoded), ci.ols("y ~ x + c", data))
    assert_results_equal(ci.mean("y", dictionary_encoded, by="c"), ci.mean("y", data, by="c"))
