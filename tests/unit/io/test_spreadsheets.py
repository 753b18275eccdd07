"""Non-data content in spreadsheets and their exports: totals, merged cells, notes, formulas and dates."""

import datetime
import gzip
import io

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from support import assert_close

import confint as ci

VALUES = np.random.default_rng(0).integers(50, 150, 12).tolist()
ROWS = [[f"shop {index // 4}", value] for index, value in enumerate(VALUES)]
HEADER = ["shop", "y"]


def write_workbook(path, rows, edit_sheet=lambda workbook, sheet: None):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        sheet = workbook.add_worksheet("Data")
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)
        edit_sheet(workbook, sheet)
    return path


@pytest.fixture(params=["csv", "streamed csv", "gzip", "xlsx"])
def save_rows(request, tmp_path, monkeypatch):
    def write_file(rows):
        if request.param == "xlsx":
            return write_workbook(tmp_path / "data.xlsx", rows)
        content = pd.DataFrame(rows).to_csv(index=False, header=False).encode()
        (tmp_path / "data.csv").write_bytes(gzip.compress(content) if request.param == "gzip" else content)
        return tmp_path / "data.csv"

    if request.param == "streamed csv":
        monkeypatch.setenv("CONFINT_MEMORY", "1kB")
    return write_file


def make_subtotal_rows(is_above):
    rows = []
    for start in range(0, len(ROWS), 4):
        subtotal = [[f"{ROWS[start][0]} Total", sum(VALUES[start : start + 4])]]
        rows += subtotal + ROWS[start : start + 4] if is_above else ROWS[start : start + 4] + subtotal
    return rows


SUMMARIZED_ROWS = {
    "known label": [*ROWS, ["TOTAL SALES", sum(VALUES)]],
    "unknown label": [*ROWS, ["Yhteensä", sum(VALUES)]],
    "no label": [*ROWS, ["", sum(VALUES)]],
    "first row": [["All shops", sum(VALUES)], *ROWS],
    "average": [*ROWS, ["Average", round(np.mean(VALUES), 1)]],
    "total and average": [*ROWS, ["Total", sum(VALUES)], ["Average", np.mean(VALUES)]],
    "subtotals below": make_subtotal_rows(is_above=False),
    "subtotals above": make_subtotal_rows(is_above=True),
}


@pytest.mark.parametrize("case", SUMMARIZED_ROWS)
def test_mean_rejects_summary_rows(case, save_rows):
    with pytest.raises(ci.InvalidInputError, match=r"is the (sum|mean) of"):
        ci.mean("y", save_rows([HEADER, *SUMMARIZED_ROWS[case]]))


def test_mean_rejects_total_detectable_only_in_unused_column(save_rows):
    rows = [[*row, 0.5] for row in ROWS]
    with pytest.raises(ci.InvalidInputError, match="its 'y' is the sum"):
        ci.mean("rate", save_rows([[*HEADER, "rate"], *rows, ["Total", sum(VALUES), 0.4]]))


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, ["Total", 90]],
        [["a", 1], ["b", 2], ["All Saints", 3], *ROWS],
        [["dilution", 2**power] for power in range(16)],
        [["a", value] for value in (0, 1, 0, 0, 1)],
    ],
)
def test_mean_keeps_rows_that_only_resemble_totals(rows, save_rows):
    assert_close(ci.mean("y", save_rows([HEADER, *rows])).estimate, np.mean([row[1] for row in rows]))


def test_infinity_is_not_classified_as_total():
    with pytest.raises(ci.InferenceError, match="'y' is inf in row 0"):
        ci.mean("y", read_text("y\ninf\n" + "".join(f"{value}\n" for value in VALUES)))


def test_merged_cells_apply_to_each_row(tmp_path):
    def merge_labels(workbook, sheet):
        for start in range(0, len(ROWS), 4):
            sheet.merge_range(start + 1, 0, start + 4, 0, ROWS[start][0])

    path = write_workbook(tmp_path / "data.xlsx", [HEADER, *([None, value] for value in VALUES)], merge_labels)
    assert_close(ci.mean("y", path, by="shop").estimate, np.reshape(VALUES, (3, 4)).mean(axis=1))


def test_notes_beside_table_and_hidden_sheets_are_skipped(tmp_path):
    def add_notes(workbook, sheet):
        sheet.write_row(2, 3, ["Mean", 12.4, "checked", "twice"])
        hidden = workbook.add_worksheet("Lookup")
        hidden.write_column(0, 0, ["y", 1, 2])
        hidden.hide()

    path = write_workbook(tmp_path / "data.xlsx", [HEADER, *ROWS], add_notes)
    assert ci.ols("y ~ .", path).n == len(ROWS)
    assert ci.mean("y", ci.read(path, sheet="Lookup")).estimate == 1.5


def test_uncalculated_formula_is_rejected_only_in_used_column(tmp_path):
    path = write_workbook(tmp_path / "data.xlsx", [["y", "z"], [1, "=A2*2"], [3, 6], [8, 16]])
    assert ci.mean("y", path).estimate == pytest.approx(4)
    with pytest.raises(ci.InvalidInputError, match=r"Cell B2 .* without being calculated"):
        ci.mean("z", path)


def test_date_cells_and_iso_text_are_one_label(tmp_path):
    days = [datetime.date(2024, 3, 1 + index // 4) for index in range(12)]
    rows = [[day if index % 2 else day.isoformat(), VALUES[index]] for index, day in enumerate(days)]
    path = write_workbook(tmp_path / "data.xlsx", [["day", "y"], *rows])
    assert ci.mean("y", path, cluster="day").n_clusters == 3
    with pytest.raises(ci.InvalidInputError, match=r"C\(day\)"):
        ci.ols("y ~ day", path)


def test_clusters_reject_dates_in_mixed_formats(save_rows):
    path = save_rows([["day", "y"], ["2024-03-01", 1], ["01/03/2024", 5], ["2024-03-02", 3]])
    with pytest.raises(ci.InvalidInputError, match="several formats"):
        ci.mean("y", path, cluster="day")


def read_text(text, **options):
    return ci.read(io.BytesIO(text.encode()), **options)


@pytest.mark.parametrize("memory", ["20kB", "1GB"])
def test_quoted_na_is_label_and_bare_na_is_missing(memory, monkeypatch):
    monkeypatch.setenv("CONFINT_MEMORY", memory)
    text = (
        '"note","country","y"\n' + '"a,\nNA","NA",1\nNA,NA,9\n"NA","ZA",2\n"b","NA",3\n"c","ZA",NA\n"d","ZA",6\n' * 20
    )
    assert_close(ci.mean("y", read_text(text), by="country").estimate, [2, 4])
    assert ci.ols("y ~ country", read_text(text)).n == 80
    assert ci.mean("y", read_text(text, missing="NA"), by="country").n == 40


def test_quoted_na_is_ambiguous_if_every_field_is_quoted():
    text = '"country","y"\n"NA","1"\n"NA","3"\n"ZA","2"\n"ZA","6"\n"ZA","NA"\n'
    assert ci.mean("y", read_text(text)).estimate == 3
    with pytest.raises(ci.InvalidInputError, match="could be a label or a missing value"):
        ci.mean("y", read_text(text), by="country")
    assert_close(ci.mean("y", read_text(text, missing=""), by="country").estimate, [2, 4])


@pytest.mark.parametrize(
    "field", ["x" * 200_000, '"' + "1 2, " * 40_000 + '"', '"' + '""a"": 1,\n' * 20_000 + '"'], ids=len
)
def test_long_field_in_unused_column_is_skipped(field):
    assert ci.mean("y", read_text("y,shape\n" + "".join(f"{value},{field}\n" for value in range(5)))).estimate == 2


@pytest.mark.parametrize(
    "labels", [["Poor", "Average", "Good"], ["None", "Some", "All"], ["Total knee", "Partial knee"]]
)
def test_categories_with_summary_words_are_data(labels):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        columns = {
            "id": np.arange(1, 201),
            "year": rng.integers(2015, 2024, 200),
            "q": rng.choice(labels, 200),
        }
        frame = pd.DataFrame(columns | {"score": rng.integers(1, 6, 200), "y": rng.normal(size=200).round(1)})
        assert ci.mean("y", read_text(frame.to_csv(index=False))).n == 200


def test_mean_rejects_total_level_of_long_data():
    frame = pd.DataFrame({"sex": ["F", "F", "M", "M", "Total", "Total"], "y": [412, 388, 501, 476, 913, 864]})
    with pytest.raises(ci.InvalidInputError, match="labelled 'Total'"):
        ci.mean("y", read_text(frame.to_csv(index=False)))


@pytest.mark.parametrize("alternative_format", ["2024/1/5", "2024-01-05 00:00:00"])
def test_groups_reject_two_formats_of_same_date(alternative_format):
    with pytest.raises(ci.InvalidInputError, match="several formats"):
        ci.mean("y", read_text(f"day,y\n2024-01-05,1\n{alternative_format},2\n2024-01-06,5\n"), by="day")


def test_title_is_not_header_of_sparse_table(tmp_path):
    rows = [["Study 12", "2024"], [*HEADER, "a", "b", "c", "d"], *ROWS]
    assert ci.mean("y", write_workbook(tmp_path / "data.xlsx", rows)).n == len(ROWS)
