"""A scene's record: its fields as they are stored, and as users get them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardyard_store.formats.hoho.samples import conform

COLMAP_POINT, DEPTH_POINT, CAMERA_POINT = range(3)
"""The values of `scene_type_ids`."""


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    """-1 is the number of points, vertices or edges."""

    @property
    def given(self) -> str:
        """Ids take a quarter of the room in a file."""
        return "int64" if self.dtype == "int16" else self.dtype


POINT_FIELDS = {
    "scene_xyz": Stored("float32", (-1, 3)),
    "scene_type_ids": Stored("int16", (-1,)),
    "scene_gestalt_ids": Stored("int16", (-1,)),
    "scene_gestalt_id2": Stored("int16", (-1,)),
    "scene_gestalt_w1": Stored("float32", (-1,)),
    "scene_ade_ids": Stored("int16", (-1,)),
    "scene_sem_conf": Stored("float32", (-1,)),
    "scene_geom_conf": Stored("float32", (-1,)),
    "scene_rgb": Stored("uint8", (-1, 3)),
}
TENSOR_FIELDS = POINT_FIELDS | {
    "verts_gt": Stored("float32", (-1, 4)),
    "bbox_center": Stored("float32", (3,)),
    "bbox_scale": Stored("float32", ()),
    "bbox_R": Stored("float32", (3, 3)),
}
"""What a batch stacks. The other fields are lists in it."""
WIREFRAME_FIELDS = {
    "wf_vertices_raw": Stored("float32", (-1, 3)),
    "wf_edges_raw": Stored("int64", (-1, 2)),
    "wf_classifications": Stored("int64", (-1,)),
    "wf_vertex_kept_mask": Stored("bool", (-1,)),
    "wf_edge_kept_mask": Stored("bool", (-1,)),
}
OPTIONAL_FIELDS = ("wf_classifications", "wf_vertex_kept_mask", "wf_edge_kept_mask")
ABSENT = "absent"
"""The stored field that lists the optional ones which a scene lacks. Those are stored empty."""

_ARRAYS = TENSOR_FIELDS | WIREFRAME_FIELDS | {"n_gt_verts": Stored("int64", ())}
STORED_FIELDS = frozenset({*_ARRAYS, "order_id", ABSENT})


def scene_key(order_id: str) -> str:
    return f"order_{order_id}"


def stored_scene(record: Mapping[str, Any]) -> dict[str, Any]:
    """A featurised or an imported record, ready to write. Raises ValueError, naming the field."""
    if not isinstance(record.get("order_id"), str | int):
        raise ValueError("it has no 'order_id'")
    absent = [name for name in OPTIONAL_FIELDS if record.get(name) is None]
    stored: dict[str, Any] = {"order_id": str(record["order_id"]), ABSENT: absent}
    for name, (dtype, shape) in _ARRAYS.items():
        if (value := record.get(name)) is None:
            if name != "scene_rgb" and name not in absent:
                raise ValueError(f"it has no '{name}'")
            value = [] if name in absent else np.zeros(stored["scene_xyz"].shape)
        try:
            stored[name] = array = conform(value, np.dtype(dtype), shape)
            if not np.isfinite(array).all():
                raise ValueError("it is not finite")
            if name in POINT_FIELDS and not 0 < len(array) == len(stored["scene_xyz"]):
                raise ValueError(f"it has {len(array)} points of {len(stored['scene_xyz'])}")
        except ValueError as error:
            raise ValueError(f"its '{name}' cannot be used: {error}") from None
    return stored
