"""Streaming writer of AnnData files. The anndata library would require the entire table in memory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from nuclens.io.atomic_writes import write_atomically

_ENCODING_VERSIONS = {
    **dict.fromkeys(["anndata", "dict"], "0.1.0"),
    **dict.fromkeys(["array", "string-array", "categorical", "dataframe"], "0.2.0"),
}
_STRING_DTYPE = h5py.string_dtype()
_SPATIAL_KEY = "obsm/spatial"
_CHUNK_VALUES = 4096
_MIN_CHUNK_ROWS = 64


def write_h5ad(
    path: Path,
    tables: Iterable[pd.DataFrame],
    columns: Sequence[str],
    markers: Sequence[str],
    layers: Sequence[str],
    spatial_columns: Sequence[str],
) -> None:
    """Write nuclei atomically to an AnnData file, with one observation per nucleus.

    Parameters
    ----------
    path
        The output file.
    tables
        Consecutive chunks of rows. Their `image` and `label` columns form the observation names.
    columns
        The columns to export. Columns that belong to no layer are stored in `obs`.
    markers
        The variable names.
    layers
        The layer names. A layer consists of the columns `LAYER_MARKER`. `layers[0]` is also stored as `X`.
    spatial_columns
        The coordinate columns, which are stored as `obsm["spatial"]`.
    """
    matrix_columns = {f"layers/{layer}": [f"{layer}_{marker}" for marker in markers] for layer in layers}
    layer_columns = {name for names in matrix_columns.values() for name in names}
    matrix_columns["X"] = matrix_columns[f"layers/{layers[0]}"]
    matrix_columns[_SPATIAL_KEY] = list(spatial_columns)
    # HDF5 interprets a slash as a group separator.
    obs_keys = {name: name.replace("/", "_") for name in columns if name not in layer_columns}
    category_codes: dict[str, dict[str, int]] = {}
    with write_atomically(path) as temporary_path, h5py.File(temporary_path, "w", locking=False) as file:
        _set_encoding(file, "anndata")
        for name in ("layers", "obsm", "varm", "obsp", "varp", "uns"):
            _set_encoding(file.create_group(name), "dict")
        _append_rows(_create_dataframe_group(file, "var", []), "_index", np.array(markers, object))
        obs = _create_dataframe_group(file, "obs", list(obs_keys.values()))
        for table in tables:
            table = table.reindex(columns=list(columns))
            _append_rows(obs, "_index", (table["image"] + "_" + table["label"].astype(str)).to_numpy(object))
            for key, names in matrix_columns.items():
                dtype = np.float64 if key == _SPATIAL_KEY else np.float32
                _append_rows(file, key, table[names].to_numpy(dtype, na_value=np.nan))
            for name, key in obs_keys.items():
                if table[name].dtype.kind == "O":
                    chunk_codes, categories = pd.factorize(table[name])
                    codes = category_codes.setdefault(key, {})
                    lookup_table = [codes.setdefault(category, len(codes)) for category in categories]
                    lookup_table.append(-1)  # In pandas and in AnnData, code -1 denotes a missing value.
                    _append_rows(obs, f"{key}/codes", np.array(lookup_table, np.int32)[chunk_codes])
                else:
                    _append_rows(obs, key, table[name].to_numpy())
        for key, codes in category_codes.items():
            _append_rows(obs, f"{key}/categories", np.array(list(codes), object))
            _set_encoding(obs[key], "categorical", {"ordered": False})


def _create_dataframe_group(file: h5py.File, name: str, columns: list[str]) -> h5py.Group:
    group = file.create_group(name)
    _set_encoding(group, "dataframe", {"_index": "_index", "column-order": np.array(columns, _STRING_DTYPE)})
    return group


def _append_rows(group: h5py.Group, name: str, values: Any) -> None:
    if name not in group:
        is_text = values.dtype.kind == "O"
        row_shape = values.shape[1:]
        dataset = group.create_dataset(
            name,
            (0, *row_shape),
            _STRING_DTYPE if is_text else values.dtype,
            maxshape=(None, *row_shape),
            chunks=(max(_CHUNK_VALUES // int(np.prod(row_shape)), _MIN_CHUNK_ROWS), *row_shape),
        )
        _set_encoding(dataset, "string-array" if is_text else "array")
    dataset = group[name]
    dataset.resize(len(dataset) + len(values), axis=0)
    dataset[len(dataset) - len(values) :] = values


def _set_encoding(element: Any, encoding_type: str, attributes: Mapping[str, Any] | None = None) -> None:
    encoding = {"encoding-type": encoding_type, "encoding-version": _ENCODING_VERSIONS[encoding_type]}
    element.attrs.update({**encoding, **(attributes or {})})
