"""Decoding one raw HoHo scene from the tar members that share a key."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from shardyard_store.errors import SampleError
from shardyard_store.formats.npy import decode_npy

_VIEW_MEMBER = re.compile(
    r"(?:k|r|t|pose_only_in_colmap)_(.+)\.npy|(?:depth|gestalt|ade)_(.+)\.png"
)
_WIREFRAME = {
    "wf_vertices": ("float32", (-1, 3)),
    "wf_edges": ("int64", (-1, 2)),
    "wf_classifications": ("int64", (-1,)),
}


def order_id_of(key: str) -> str:
    return key.rpartition("/")[2].removeprefix("order_")


def view_ids(members: Iterable[str]) -> list[str]:
    """The sorted ids of all views that have a member. `members` are lower-case suffixes."""
    matches = filter(None, map(_VIEW_MEMBER.fullmatch, members))
    return sorted({match[1] or match[2] for match in matches})


def decode_wds_sample(sample: Mapping[str, Any], *, original_types: bool = False) -> dict[str, Any]:
    """Arrange a WebDataset sample by view. Raises SampleError for a member that is unreadable.

    Every per-view list follows `image_ids`. A missing image is None, and a missing K, R or t is
    zeros. Images and `colmap` stay encoded. Each `t` has the shape (3,), and the `wf_*` values are
    arrays; with `original_types`, they are (3,1) and lists, as in HoHo's own loader.
    """
    members = {name.lower(): value for name, value in sample.items()}
    if "__key__" not in members and "key" not in members:
        raise SampleError("the sample has no `__key__`")
    ids, t_shape = view_ids(members), (3, 1) if original_types else (3,)

    def array(name: str, dtype: npt.DTypeLike, *shape: int) -> npt.NDArray[Any]:
        return _array(f"{name}.npy", members.get(f"{name}.npy"), np.dtype(dtype), shape)

    def images(kind: str) -> list[dict[str, bytes] | None]:
        found = (members.get(f"{kind}_{each}.png") for each in ids)
        return [None if data is None else {"bytes": data} for data in found]

    scene: dict[str, Any] = {
        "order_id": order_id_of(members.get("__key__") or members["key"]),
        "image_ids": ids,
        "K": [array(f"k_{each}", np.float32, 3, 3) for each in ids],
        "R": [array(f"r_{each}", np.float32, 3, 3) for each in ids],
        "t": [array(f"t_{each}", np.float32, *t_shape) for each in ids],
        "pose_only_in_colmap": [bool(array(f"pose_only_in_colmap_{each}", bool)) for each in ids],
        **{kind: images(kind) for kind in ("ade", "depth", "gestalt")},
    }
    wireframe = wireframe_arrays({name: members.get(f"{name}.npy") for name in _WIREFRAME})
    for name, values in wireframe.items():
        scene[name] = values.tolist() if original_types else values
    return scene | {"colmap": members.get("colmap.zip")}


def wireframe_arrays(values: Mapping[str, Any]) -> dict[str, npt.NDArray[Any]]:
    """The three `wf_*` arrays, from lists, arrays or the bytes of .npy files."""
    return {
        name: _array(f"{name}.npy", values.get(name), np.dtype(dtype), shape)
        for name, (dtype, shape) in _WIREFRAME.items()
    }


def coerce_array(value: object, dtype: np.dtype[Any], shape: tuple[int, ...]) -> npt.NDArray[Any]:
    """Copy `value` into this dtype and shape, where -1 is any length. Raises ValueError.

    Axes of length one may be added or dropped. Any other reshape is refused, and so is a cast to an
    integer or boolean type that changes a value.
    """
    found = np.asarray(value)
    if found.dtype.kind not in "biuf":
        raise ValueError(f"it holds {found.dtype}, not numbers")
    if -1 in shape and not found.size:
        return np.zeros([max(length, 0) for length in shape], dtype)
    wrong_shape = f"its shape is {found.shape}, not {shape}".replace("-1", "N")
    try:
        shaped = found.reshape(shape)
    except ValueError:
        raise ValueError(wrong_shape) from None
    if shaped.squeeze().shape != found.squeeze().shape:
        raise ValueError(wrong_shape)
    with np.errstate(all="ignore"):
        cast = shaped.astype(dtype, order="C")
    if dtype.kind != "f" and (cast != shaped).any():
        raise ValueError(f"its values do not fit {dtype}")
    return cast


def _array(
    name: str, member: object, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> npt.NDArray[Any]:
    """Decode an array member. A missing one gives zeros, or an empty array."""
    if member is None:
        return np.zeros([max(length, 0) for length in shape], dtype)
    try:
        return coerce_array(
            decode_npy(member) if isinstance(member, bytes) else member, dtype, shape
        )
    except (SampleError, ValueError) as error:
        raise SampleError(f"{name} cannot be used: {error}") from error
