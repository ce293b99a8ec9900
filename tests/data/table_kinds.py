"""Each library's tables and columns, made from the numbers of their rows, and read back as those."""

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa


def _texts(ids):
    return [f"{row:040}" for row in ids]


def _arrow(ids):
    turns = pa.list_(pa.struct({"content": pa.string()}))
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "text": pa.array(_texts(ids), pa.string()),
            "turns": pa.array([[{"content": text}] for text in _texts(ids)], turns),
        }
    )


def _frame(ids):
    return _arrow(ids).to_pandas()


def _shuffled_dataset(ids):
    return datasets.Dataset(_arrow(ids[::-1]), fingerprint="made").select(range(len(ids))[::-1])


KINDS = {
    "pandas DataFrame": _frame,
    "pandas DataFrame with labels": lambda ids: _frame(ids).set_index(["text", "id"], drop=False),
    "pandas Series": lambda ids: _frame(ids)["text"],
    "pandas Index": lambda ids: pd.Index(_texts(ids), dtype="string"),
    "pandas array": lambda ids: pd.array(ids, "Int64"),
    "Arrow Array": lambda ids: pa.array(_texts(ids), pa.string()),
    "Arrow Array of views": lambda ids: pa.array(_texts(ids), pa.string_view()),
    "Arrow ChunkedArray": lambda ids: pa.chunked_array([_texts(ids[:1]), _texts(ids[1:])], pa.string()),
    "Arrow RecordBatch": lambda ids: pa.record_batch(_arrow(ids).to_pydict(), _arrow(ids).schema),
    "Arrow Table": _arrow,
    "polars DataFrame": lambda ids: pl.from_arrow(_arrow(ids)),
    "polars Series": lambda ids: pl.Series("text", _texts(ids), pl.String),
    "Dataset": _shuffled_dataset,
}


def cells(table):
    """By column, as Python's own values."""
    if isinstance(table, datasets.Dataset):
        return table.to_dict()
    if isinstance(table, pa.Table | pa.RecordBatch):
        return table.to_pydict()
    if isinstance(table, pl.DataFrame):
        return table.to_dict(as_series=False)
    if isinstance(table, pd.DataFrame):
        return pa.Table.from_pandas(table, preserve_index=False).to_pydict()
    return {"": table.to_pylist() if hasattr(table, "to_pylist") else list(table)}
