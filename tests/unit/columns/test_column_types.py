"""A column yields the same model whether it is read from a DataFrame, a file or Dask."""

import datetime
import decimal
import io
import unicodedata

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import assert_close, assert_results_equal

import confint as ci

ROW_COUNT = 60
CODES = np.arange(ROW_COUNT) % 3


@pytest.fixture(autouse=True, params=["in memory", "streamed"])
def _set_memory_limit(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setenv("CONFINT_MEMORY", "14kB")


def make_frame(**columns):
    generator = np.random.default_rng(0)
    return pd.DataFrame({"y": generator.normal(size=ROW_COUNT), "x": generator.normal(size=ROW_COUNT), **columns})


def make_csv(frame):
    return ci.read(io.BytesIO(frame.to_csv(index=False).encode()))


def make_source(frame, kind, directory):
    if kind == "parquet":
        frame.to_parquet(directory / "data.parquet")
        return directory / "data.parquet"
    if kind == "feather":
        frame.to_feather(directory / "data.feather")
        return directory / "data.feather"
    if kind == "stream":
        return ci.read(io.BytesIO(frame.to_parquet()))
    return pa.Table.from_pandas(frame) if kind == "arrow" else dd.from_pandas(frame, npartitions=3)


SAVED_COLUMNS = {
    "integer category": pd.Categorical(CODES * 10),
    "float category": pd.Categorical(CODES / 2),
    "period": pd.period_range("2024Q1", periods=3, freq="Q")[CODES],
    "interval": pd.interval_range(0, 3)[CODES],
    "UTC offset": pd.date_range("2024-02-01T00:00+05:30", periods=3)[CODES],
}


@pytest.mark.parametrize("kind", ["parquet", "feather", "stream", "arrow", "dask"])
@pytest.mark.parametrize("column", SAVED_COLUMNS)
def test_saved_column_matches_frame_terms_and_labels(column, kind, tmp_path):
    frame = make_frame(g=SAVED_COLUMNS[column])
    source = make_source(frame, kind, tmp_path)
    formula = "y ~ x + C(g)" if column == "UTC offset" else "y ~ x + g"
    assert ci.ols(formula, source).terms == ci.ols(formula, frame).terms
    assert_results_equal(ci.ols(formula, source), ci.ols(formula, frame))
    assert ci.mean("y", source, cluster="g").n_clusters == 3
    label = frame.g[1]
    assert_close(ci.mean("y", source, by="g")[label].estimate, frame.y[frame.g == label].mean())


def test_arrow_file_preserves_numeric_category_order(tmp_path):
    frame = make_frame(g=pd.Categorical(CODES, [2, 0, 1]))
    assert ci.ols("y ~ g", make_source(frame, "feather", tmp_path)).terms == ("Intercept", "g[T.0]", "g[T.1]")


@pytest.mark.parametrize("kind", ["parquet", "feather", "arrow", "csv"])
def test_dot_formula_excludes_saved_index(kind, tmp_path):
    frame = make_frame().query("x > -1")
    source = ci.read(io.BytesIO(frame.to_csv().encode())) if kind == "csv" else make_source(frame, kind, tmp_path)
    assert_results_equal(ci.ols("y ~ .", source), ci.ols("y ~ x", frame))


@pytest.mark.parametrize("values", [["01001", "02130", "10003"], ["10", "20", "30"], [1, 5, 10], [0.5, 1.5, 4.0]])
def test_partition_key_preserves_dtype(values, tmp_path):
    frame = make_frame(g=np.array(values)[CODES])
    frame.to_parquet(tmp_path / "table", partition_cols=["g"])
    assert ci.mean("y", tmp_path / "table", by="g").to_frame()["g"].tolist() == values
    assert_results_equal(ci.ols("y ~ g", tmp_path / "table"), ci.ols("y ~ g", frame))


def test_partition_key_without_pandas_metadata_keeps_leading_zeros(tmp_path):
    frame = pl.from_pandas(make_frame(code=np.array(["01", "02", "10"])[CODES], year=2020 + CODES))
    for (code, year), partition in frame.group_by("code", "year"):
        (tmp_path / f"code={code}" / f"year={year}").mkdir(parents=True)
        partition.drop("code", "year").write_parquet(tmp_path / f"code={code}" / f"year={year}" / "part.parquet")
    assert ci.mean("y", tmp_path, by="code").to_frame()["code"].tolist() == ["01", "02", "10"]
    assert_results_equal(ci.ols("y ~ year", tmp_path), ci.ols("y ~ year", frame))


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_read_rejects_table_format(log, pattern, tmp_path):
    make_frame().to_parquet(tmp_path / "part.parquet")
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    with pytest.raises(ci.InvalidInputError, match=r"is a (Delta|Hudi|Iceberg) table"):
        ci.mean("y", tmp_path / pattern)


@pytest.mark.parametrize("name", ["data.parquet.gzip", "data.snappy.parquet", "part-0000"])
def test_read_detects_parquet(name, tmp_path):
    make_frame().to_parquet(tmp_path / name)
    assert_results_equal(ci.mean("y", tmp_path / name), ci.mean("y", make_frame()))


@pytest.mark.parametrize(("name", "message"), [("a.jsonl", "JSON Lines"), ("a.json.gz", "JSON"), ("a.rds", "R")])
def test_read_names_unsupported_format(name, message, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(ci.InvalidInputError, match=f"in {message} format"):
        ci.read(tmp_path / name)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, make_csv, lambda frame: dd.from_pandas(frame, 2)])
@pytest.mark.parametrize(
    "values",
    [
        ["24%", "5%", "7.5%"],
        ["$1,200", "$5", "$80"],
        ["1.5", "n/a", "3"],
        ["2024-03-01", "2024-03-02", "2024-04-01"],
        ["01/03/2024", "02/03/2024", "13/03/2024"],
    ],
)
def test_ols_rejects_numbers_and_dates_as_text(values, convert):
    source = convert(make_frame(g=np.array(values)[CODES]))
    with pytest.raises(ci.InvalidInputError, match=r"C\(g\)"):
        ci.ols("y ~ g", source)
    assert len(ci.ols("y ~ C(g)", source)) == 3


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(["5%", "10%", "20%"]),
        ["01", "02", "10"],
        ["1", "2", "3+"],
        ["<5", "5", ">5"],
        ["2024Q1", "2024Q2", "2024Q3"],
    ],
)
def test_ols_keeps_categories_that_resemble_numbers(column):
    assert len(ci.ols("y ~ g", make_frame(g=pd.Series(column).array[CODES]))) == 3


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, make_csv, lambda frame: dd.from_pandas(frame, 2)])
def test_unicode_equivalent_labels_are_merged(convert):
    towns = np.array(["Zürich", "Genève", "Bern"])[CODES]
    mixed_forms = [unicodedata.normalize("NFD" if index > 40 else "NFC", town) for index, town in enumerate(towns)]
    expected = ci.ols("y ~ g", make_frame(g=towns))
    assert ci.ols("y ~ g", convert(make_frame(g=mixed_forms))).terms == expected.terms
    assert ci.mean("y", convert(make_frame(g=mixed_forms)), cluster="g").n_clusters == 3


def test_decimal_column_is_accepted_as_time(monkeypatch):
    monkeypatch.delenv("CONFINT_MEMORY", raising=False)
    frame = make_frame(t=np.arange(ROW_COUNT) / 4)
    decimals = frame.assign(t=[decimal.Decimal(f"{value:.2f}") for value in frame.t])
    for source in (decimals, pl.from_pandas(decimals)):
        assert_results_equal(
            ci.mean("y", source, time="t", vcov="HAC", lags=3), ci.mean("y", frame, time="t", vcov="HAC", lags=3)
        )


DAYS = pd.Series(pd.date_range("2020-01-01", periods=3)[CODES])
INTEGERS = pd.Series(CODES)


def make_dask_frame(first_clusters, second_clusters):
    partitions = [make_frame(g=first_clusters), make_frame(g=second_clusters)]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(list(map(dask.delayed, partitions)), meta=partitions[0][:0], verify_meta=False)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (DAYS.dt.as_unit("ns"), DAYS.dt.as_unit("s")),
        (DAYS, DAYS.dt.date),
        (DAYS.dt.tz_localize("UTC"), DAYS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        (INTEGERS, INTEGERS.astype(object)),
        (INTEGERS * 1.0, INTEGERS.astype("category")),
        (INTEGERS, INTEGERS.map(decimal.Decimal)),
        (INTEGERS.astype(str), INTEGERS.astype(str).astype("category")),
        ((INTEGERS * datetime.timedelta(1)).dt.as_unit("ms"), (INTEGERS * datetime.timedelta(1)).dt.as_unit("ns")),
    ],
)
def test_dask_clusters_do_not_depend_on_partition_dtype(first, second):
    assert ci.mean("y", make_dask_frame(first, second), cluster="g").n_clusters == 3


@pytest.mark.parametrize("dtype", [str, "category"])
def test_dask_rejects_mixed_type_cluster_column(dtype):
    with pytest.raises(ci.InferenceError, match="one type in all the partitions"):
        ci.mean("y", make_dask_frame(INTEGERS, INTEGERS.astype(str).astype(dtype)), cluster="g")


@pytest.mark.parametrize(("relative_change", "is_accepted"), [(1e-15, True), (1e-6, False)])
def test_recomputed_floats_allow_only_rounding_differences(relative_change, is_accepted):
    generator = np.random.default_rng(1)
    frame = make_frame(g=np.arange(ROW_COUNT) % 10)

    def perturb_values(values):
        return values * (1 + relative_change * generator.normal(size=len(values)))

    partitions = dd.from_pandas(frame, 2).map_partitions(
        lambda partition: partition.assign(y=perturb_values(partition.y))
    )
    query = pl.from_pandas(frame).lazy().with_columns(pl.col("y").map_batches(perturb_values, pl.Float64))
    for source in (partitions, query):
        if is_accepted:
            assert_results_equal(ci.ols("y ~ x", source).with_vcov(cluster="g"), ci.ols("y ~ x", frame, cluster="g"))
        else:
            with pytest.raises(ci.InvalidInputError, match="has changed"):
                ci.ols("y ~ x", source).with_vcov(cluster="g")


def test_unordered_lazy_frame_rejects_positional_alignment(monkeypatch):
    monkeypatch.delenv("CONFINT_MEMORY", raising=False)
    frame = make_frame(g=np.arange(ROW_COUNT))
    unordered = pl.from_pandas(frame).lazy().group_by("g").mean()
    fit = ci.ols("y ~ x", unordered)
    for call in (
        lambda: ci.ols(frame.y.to_numpy(), unordered.select("x")),
        lambda: ci.mean("y", unordered, weights=np.ones(ROW_COUNT)),
        lambda: fit.predict(unordered),
        fit.residuals,
    ):
        with pytest.raises(ci.UnsupportedOptionError, match=r"data\.collect\(\)"):
            call()
    ordered = pl.from_pandas(frame).lazy().group_by("g", maintain_order=True).mean().filter(pl.col("g") >= 0)
    assert_results_equal(ci.ols(frame.y.to_numpy(), ordered.select("x")), fit)


def test_ols_rejects_mostly_percentage_text_column():
    with pytest.raises(ci.InvalidInputError, match="looks numeric"):
        ci.ols("y ~ g", make_frame(g=["unknown", *(f"{index % 20}%" for index in range(ROW_COUNT - 1))]))
    assert len(ci.ols("y ~ g", make_frame(g=np.array(["1.2.0", "1.10.3", "2.0.0"])[CODES]))) == 3


def test_interval_category_raises_descriptive_error(tmp_path):
    frame = make_frame(g=pd.cut(CODES, 2))
    for kind in ("feather", "arrow"):
        with pytest.raises(ci.InferenceError, match=r"pd\.cut"):
            ci.ols("y ~ g", make_source(frame, kind, tmp_path))
