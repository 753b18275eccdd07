"""The spill file and the memory limit."""

import os

import numpy as np
import pandas as pd
import polars as pl
import pytest

import confint as ci
from confint._src.blocks.streaming.spill_file import SpillFile


def test_spill_file_read_preserves_shared_file_offset():
    spill_file = SpillFile()
    items = list(map(spill_file.put, [np.arange(10_000.0), np.ones(10_000)]))
    expected_offset = os.lseek(spill_file.file.fileno(), 0, os.SEEK_CUR)
    assert items[0].get()[-1] == 9_999
    assert os.lseek(spill_file.file.fileno(), 0, os.SEEK_CUR) == expected_offset


def test_invalid_memory_setting_is_rejected(monkeypatch):
    monkeypatch.setenv("CONFINT_MEMORY", "plenty")
    with pytest.raises(ci.InvalidInputError, match="CONFINT_MEMORY is 'plenty'"):
        ci.mean("y", pl.from_pandas(pd.DataFrame({"y": [1.0, 2.0]})).lazy())
