"""File inputs match the in-memory result or raise an error that names the cause."""

import gzip
import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from support import assert_results_equal, make_sample_data

import confint as ci
from confint.cli import main


@pytest.fixture(autouse=True, params=["whole", "in chunks"])
def set_memory_limit(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setenv("CONFINT_MEMORY", "20kB")


@pytest.fixture
def data():
    return make_sample_data(200)[["y", "x", "c", "g"]]


def fit_model(data):
    return ci.ols("y ~ x + c", data, cluster="g")


def format_csv(data, **options):
    return data.to_csv(index=False, lineterminator="\n", **options)


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


CSV_WRITERS = {
    "tabs": lambda data: format_csv(data, sep="\t"),
    "decimal commas": lambda data: format_csv(data, sep=";", decimal=","),
    "semicolons and points": lambda data: format_csv(data, sep=";"),
    "windows": lambda data: "\ufeff" + format_csv(data).replace("\n", "\r\n"),
    "quoted": lambda data: format_csv(data.assign(note='a, "b"\nc'), quoting=1),
    "spaces": lambda data: format_csv(data).replace(",", " , "),
    "blank rows": lambda data: format_csv(data).replace("\n", "\n\n", 150) + ",,,\n",
    "old line ends": lambda data: format_csv(data.assign(note="a|b")).replace("\n", "\r").replace("a|b", '"a\nb"'),
    "title": lambda data: "Survey of 2024\n\n" + format_csv(data),
    "gaps at the end of rows": lambda data: format_csv(data.assign(note=None)),
    "gzip": lambda data: gzip.compress(format_csv(data).encode()),
}


@pytest.mark.parametrize("dialect", CSV_WRITERS)
def test_csv_dialects_match_dataframe(dialect, data, tmp_path):
    path = write_file(tmp_path / "d.csv", CSV_WRITERS[dialect](data))
    assert_results_equal(fit_model(path), fit_model(data))
    assert_results_equal(fit_model(ci.read(io.BytesIO(path.read_bytes()))), fit_model(data))


def test_arrow_directory_and_stream_sources_match_dataframe(data, tmp_path):
    data.to_feather(tmp_path / "d.arrow")
    data.to_parquet(tmp_path / "keyed", partition_cols=["c"])
    directory = tmp_path / "parts"
    directory.mkdir()
    for name, text in {
        "1.csv": format_csv(data[:90]),
        "2.csv": format_csv(data[90:]),
        "_SUCCESS": "",
        "notes.md": "#",
    }.items():
        write_file(directory / name, text)
    for source in (tmp_path / "d.arrow", tmp_path / "keyed", directory, ci.read(io.BytesIO(data.to_parquet()))):
        assert_results_equal(fit_model(source), fit_model(data))


def test_workbook_sheets_match_dataframe(data, tmp_path, monkeypatch):
    data = data.assign(x=data.x * 1e-7, g=data.g.map(lambda cluster_id: "0" * (cluster_id % 2) + str(cluster_id // 2)))
    path = tmp_path / "d.xlsx"
    with pd.ExcelWriter(path, engine="xlsxwriter") as writer:
        data.to_excel(writer, sheet_name="Data", index=False, startrow=3, startcol=1)
        writer.sheets["Data"].write(0, 0, "A title")
        writer.book.add_worksheet("Empty")
    assert_results_equal(fit_model(path), fit_model(data), 1e-11)
    assert_results_equal(fit_model(ci.read(path, skip=3)), fit_model(data), 1e-11)
    with pd.ExcelWriter(path, engine="xlsxwriter") as writer:
        data.assign(x=[*data.x[:-1], "n/a"]).to_excel(writer, sheet_name="Stray", index=False)
        data.to_excel(writer, sheet_name="Data", index=False)
    assert_results_equal(fit_model(ci.read(path, sheet="Data")), fit_model(data), 1e-11)
    assert_results_equal(fit_model(ci.read(path, sheet="Stray", missing="n/a")), fit_model(data[:-1]), 1e-11)
    for options, message in [({}, "several sheets.*sheet='Stray'"), ({"sheet": "data"}, "Did you mean 'Data'")]:
        with pytest.raises(ci.InferenceError, match=message):
            ci.read(path, **options)
    with pytest.raises(ci.InvalidInputError, match="row 200 holds 'n/a'"):
        fit_model(ci.read(path, sheet="Stray"))


@pytest.mark.parametrize(
    ("value", "options", "parsed_value"),
    [("n/a", {"missing": "n/a"}, np.nan), ("1,234", {"decimal": "."}, 1234), ("-", {"missing": ["-", "?"]}, np.nan)],
)
def test_late_invalid_value_error_names_option(value, options, parsed_value, tmp_path):
    data = make_sample_data(1500)[["y", "x", "c", "g"]]
    path = write_file(tmp_path / "d.csv", format_csv(data.assign(x=[*data.x[:-1], value])))
    with pytest.raises(ci.InvalidInputError, match=f"row 1,500 holds '{value}'.*--{next(iter(options))}"):
        fit_model(path)
    assert_results_equal(fit_model(ci.read(path, **options)), fit_model(data.assign(x=[*data.x[:-1], parsed_value])))


@pytest.mark.parametrize(
    ("early_value", "late_value", "parsed_value"),
    [("3", "2.5", 2.5), ("3", "NA", np.nan), ("3", " 4 ", 4), ("3", "2,5", 2.5), ("", "1e3", 1000)],
)
def test_late_type_change_preserves_rows(early_value, late_value, parsed_value, tmp_path):
    values = [early_value, "1"] * 600 + [late_value]
    path = write_file(
        tmp_path / "d.tsv", "i\tx\n" + "".join(f"{index}\t{value}\n" for index, value in enumerate(values))
    )
    actual = ci.mean("x", path)
    expected = ci.mean([float(early_value or "nan"), 1] * 600 + [parsed_value])
    assert_results_equal(actual, expected)
    assert actual.n == expected.n


@pytest.mark.parametrize("missing_row", [3, 1400])
def test_na_in_numeric_column_is_parsed_as_float(missing_row, tmp_path):
    data = make_sample_data(1500)[["y", "x", "c", "g"]]
    data.loc[missing_row, "x"] = np.nan
    table = ci.read(write_file(tmp_path / "d.csv", format_csv(data, na_rep="NA")))
    assert_results_equal(fit_model(table), fit_model(data))
    assert all(batch.numbers["x"].dtype.is_float() for batch in table.grids[0].iterate_batches(["x"], [], ["x"]))


def test_numeric_labels_stay_distinct_in_late_rows(tmp_path):
    codes = ["7", "8"] * 300 + ["007", "007", "7.0", "7.0"]
    path = write_file(
        tmp_path / "d.csv", "y,g\n" + "".join(f"{np.sin(index)},{code}\n" for index, code in enumerate(codes))
    )
    assert ci.mean("y", path, cluster="g").n_clusters == 4
    assert ci.mean("y", path, by="g").to_frame()["g"].tolist() == ["007", "7", "7.0", "8"]


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
@pytest.mark.parametrize("term", ["name", "C(number)", "C(number / 2)"])
def test_high_cardinality_category_error_suggests_cluster(frame_type, term, monkeypatch):
    monkeypatch.delenv("CONFINT_MEMORY", raising=False)
    number = np.arange(150_000)
    with pytest.raises(ci.InferenceError, match=r"over 100,000 levels.*use it as cluster="):
        ci.ols(f"y ~ {term}", frame_type({"y": np.sin(number), "number": number, "name": number.astype(str)}))


@pytest.mark.parametrize("text", ["y;b\n1.200;1\n2.950;2\n", "y;b\n4.150;1\n0;2\n", "y\tb\n3.200\t1,5\n950\t2\n"])
def test_ambiguous_thousands_separator_requires_decimal(text, tmp_path):
    path = write_file(tmp_path / "d.csv", text)
    with pytest.raises(ci.InvalidInputError, match=r"may separate thousands.*--decimal"):
        ci.mean("y", path)
    assert ci.mean("y", ci.read(path, decimal=",")).estimate == pytest.approx(2075)


def test_partition_and_cell_labels_stay_distinct(tmp_path):
    data = pd.DataFrame(
        {"y": np.sin(range(12)), "g": ["007", "7", "8"] * 4, "k": [1, 2] * 6, "dose": [1e-11, 2e-11] * 6}
    )
    data.to_parquet(tmp_path / "keyed", partition_cols=["k", "g"])
    assert_results_equal(ci.ols("y ~ k + g", tmp_path / "keyed"), ci.ols("y ~ k + g", data))
    data.to_excel(tmp_path / "d.xlsx", index=False)
    assert_results_equal(ci.mean("y", tmp_path / "d.xlsx", by="dose"), ci.mean("y", data, by="dose"))


@pytest.mark.parametrize("ordered", [True, False])
def test_stored_categorical_preserves_level_order(ordered, data, tmp_path):
    data = data.assign(c=pd.Categorical(data.c, sorted(set(data.c), reverse=True), ordered))
    data.to_parquet(tmp_path / "d.parquet", row_group_size=70)
    data.to_feather(tmp_path / "d.arrow")
    for source in (tmp_path / "d.parquet", tmp_path / "d.arrow", ci.read(io.BytesIO(data.to_parquet()))):
        assert_results_equal(fit_model(source), fit_model(data))
    unordered = pl.from_pandas(data).cast({"c": pl.String}).cast({"c": pl.Categorical})
    unordered.write_parquet(tmp_path / "p.pq")
    assert_results_equal(fit_model(tmp_path / "p.pq"), fit_model(unordered))


def test_partition_key_does_not_replace_stored_column(tmp_path):
    for name in ("all/y=1", "all/y=2", "some/k=1/y=1"):
        (tmp_path / name).mkdir(parents=True)
        pl.DataFrame({"y": np.arange(41.0)}).write_parquet(tmp_path / name / "d.parquet")
    assert ci.mean("y", tmp_path / "all").estimate == pytest.approx(20)
    with pytest.raises(ci.InferenceError, match="Several columns are named 'y'"):
        ci.mean("y", tmp_path / "some", by="k")


@pytest.mark.parametrize("text", ["y\n1.5\n-99.0\n3\n-99\n", "g;y\na;1,5\na;-99,00\na;3\n"])
def test_numeric_missing_marker_matches_any_format(text, tmp_path):
    assert ci.mean("y", ci.read(write_file(tmp_path / "d.csv", text), missing=-99)).estimate == pytest.approx(2.25)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("g,y\na,10.3\nb,20.3\nc,30.3\nTotal,61.0\n", {}, "last row .* labelled 'Total'"),
        ("g,y\nTotal,60\na,10\nb,20\nc,30\n", {}, "first row .* labelled 'Total'"),
        ("g,y\na,true\nb,false\nc,n/a\n", {}, "true or false, but data row 3 holds 'n/a'"),
        ("g,y\na,1\nb,2\ng,y\nc,3\n", {}, "header is repeated"),
        ('g, y\n"a", "1"\n"b", "2"\n', {}, "space between the separator and the quote"),
        ('y,g\n1,"a\n2,b\n3,"c\n4,d\n9,e\n', {}, "Line 2 .* never closed"),
        ("g;y\na;0,5\nb;0,7\nc;1.5\n", {}, "'0,5' in data row 1 and '1.5' in data row 3"),
        ("g;y\na;1.5\nb;2.25\n", {"decimal": ","}, "does not agree with decimal=','"),
        ("Report,2024\ng,y\na,1\nb,2\n", {}, "--skip"),
        ("g,y\na,1\nb,2\n", {"skip": 99}, "skips all of .* 3 lines"),
    ],
)
def test_csv_errors_name_cause(text, options, message, tmp_path):
    with pytest.raises(ci.InferenceError, match=message):
        ci.mean("y", ci.read(write_file(tmp_path / "d.csv", text), **options))


def test_read_applies_separator_decimal_and_skip(tmp_path):
    path = write_file(tmp_path / "d.csv", "made:by:hand\na:b\n" + "1.234:1\n12:2\n1.000,5:3\n")
    assert ci.mean("a", ci.read(path, separator=":", decimal=",", skip=1)).estimate == pytest.approx(2246.5 / 3)
    arguments = ["mean", "a", "-", "--separator", ":", "--decimal", ",", "--skip", "1", "--format", "json"]
    stdout = CliRunner().invoke(main, arguments, input=path.read_bytes()).stdout
    assert json.loads(stdout)["estimates"][0]["estimate"] == pytest.approx(2246.5 / 3)
    with pytest.raises(ci.InvalidInputError, match=r"holds '1\.5'"):
        ci.mean("a", ci.read(write_file(path, "a;b\n1,5;1\n1.5;2\n2;3\n"), decimal=","))


@pytest.mark.parametrize(
    ("name", "make_content", "message"),
    [
        ("d.csv", lambda data: "", "is empty"),
        ("d.csv", lambda data: "y,x,c,g\n", "has no rows"),
        ("d.csv", lambda data: format_csv(data) + "1,2", "Line 202 .* has 2 fields"),
        ("d.csv", lambda data: format_csv(data) + "1,2,a,3,4\n", "Line 202 .* has 5 fields"),
        ("d.csv", lambda data: format_csv(data) + "1,234,2,a,", "Line 202 .* has 5 fields"),
        ("d.csv", lambda data: format_csv(data).replace("\n", ",\n").replace(",\n", "\n", 1), "Line 2 .* has 5 fields"),
        ("d.csv", lambda data: data.to_csv(index_label=False), "Line 2 .* has 5 fields"),
        (
            "d.csv",
            lambda data: format_csv(data) + '1,2,5" pipe,3\n1,2,6" pipe,3\n',
            "Line 202 .* quotation mark inside a field",
        ),
        (
            "d.csv",
            lambda data: format_csv(data) + f"{data.y.sum()},{data.x.sum()},Total,\n,,Source: us,\n",
            "labelled 'Total'",
        ),
        ("d.csv", lambda data: format_csv(data) + '1,2,"nor', "Line 202 .* never closed"),
        ("d.csv", lambda data: format_csv(data.assign(k=1)).replace(",k", ",x"), "Several columns are named 'x'"),
        ("d.csv", lambda data: format_csv(data) + f"{data.y.sum()},{data.x.sum()},Total,\n", "labelled 'Total'"),
        ("d.csv.gz", lambda data: gzip.compress(format_csv(data).encode())[:-300], "truncated or corrupt"),
        ("d.parquet", lambda data: data.to_parquet()[:-300], "truncated or corrupt"),
        ("d.arrow", lambda data: pl.from_pandas(data).write_ipc(None).getvalue()[:-300], "truncated or corrupt"),
        ("d.xlsx", lambda data: format_csv(data), "as a workbook"),
        ("d.dta", lambda data: "", "Stata format"),
    ],
)
def test_read_rejects_malformed_files(name, make_content, message, data, tmp_path):
    with pytest.raises(ci.InferenceError, match=message):
        fit_model(write_file(tmp_path / name, make_content(data)))


def test_unknown_column_suggests_skip_only_without_similar_name(tmp_path):
    path = write_file(tmp_path / "d.csv", "price,weight\n1,2\n3,4\n")
    with pytest.raises(ci.InvalidInputError, match="--skip"):
        ci.mean("zzz", path)
    with pytest.raises(ci.InferenceError, match="Did you mean 'price'") as error:
        ci.mean("prise", path)
    assert "--skip" not in str(error.value)


def test_read_rejects_missing_or_inconsistent_files(data, tmp_path):
    for pattern, message in [("*.csv", "No file matches"), ("", "directory with no CSV")]:
        with pytest.raises(ci.InferenceError, match=message):
            fit_model(tmp_path / pattern)
    for index, partition in enumerate([data, data.astype({"g": str}).rename(columns={"x": "z"})]):
        partition.to_parquet(tmp_path / f"{index}.parquet")
        write_file(tmp_path / f"{index}.csv", format_csv(partition))
    for pattern, message in [
        ("*.parquet", "'x' is Float64 in .* and absent in"),
        ("*.csv", "different header"),
        ("", "different formats"),
    ]:
        with pytest.raises(ci.InferenceError, match=message):
            fit_model(tmp_path / pattern)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("d.csv", {"sheet": "A"}),
        ("d.parquet", {"decimal": ","}),
        ("d.csv", {"separator": ";;"}),
        ("d.csv", {"skip": -1}),
    ],
)
def test_read_rejects_invalid_options(name, options, data, tmp_path):
    with pytest.raises(ci.InferenceError, match=f"{next(iter(options))}="):
        ci.read(write_file(tmp_path / name, format_csv(data)), **options)


def test_last_value_that_is_half_the_sum_of_three_others_is_data(tmp_path):
    path = tmp_path / "short.csv"
    path.write_text("y\n2.5\n3.5\n5.0\n5.5\n")
    assert ci.mean("y", path).estimate == pytest.approx(4.125)
