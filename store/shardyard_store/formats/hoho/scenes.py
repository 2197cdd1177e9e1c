"""The fields of a scene's record, with their stored and their loaded types."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardyard_store.formats.hoho.samples import coerce_array

COLMAP_POINT, DEPTH_POINT, CAMERA_POINT = range(3)
"""The values of `scene_type_ids`."""


class StoredField(NamedTuple):
    """The dtype and shape in which a field is stored."""

    dtype: str
    shape: tuple[int, ...]
    """-1 is the number of points, vertices or edges."""

    @property
    def loaded_dtype(self) -> str:
        """The dtype that users get. Ids are stored as int16, a quarter of the size of int64."""
        return "int64" if self.dtype == "int16" else self.dtype


POINT_FIELDS = {
    "scene_xyz": StoredField("float32", (-1, 3)),
    "scene_type_ids": StoredField("int16", (-1,)),
    "scene_gestalt_ids": StoredField("int16", (-1,)),
    "scene_gestalt_id2": StoredField("int16", (-1,)),
    "scene_gestalt_w1": StoredField("float32", (-1,)),
    "scene_ade_ids": StoredField("int16", (-1,)),
    "scene_sem_conf": StoredField("float32", (-1,)),
    "scene_geom_conf": StoredField("float32", (-1,)),
    "scene_rgb": StoredField("uint8", (-1, 3)),
}
TENSOR_FIELDS = POINT_FIELDS | {
    "verts_gt": StoredField("float32", (-1, 4)),
    "bbox_center": StoredField("float32", (3,)),
    "bbox_scale": StoredField("float32", ()),
    "bbox_R": StoredField("float32", (3, 3)),
}
"""The fields that a batch stacks into tensors. It holds the others as lists."""
WIREFRAME_FIELDS = {
    "wf_vertices_raw": StoredField("float32", (-1, 3)),
    "wf_edges_raw": StoredField("int64", (-1, 2)),
    "wf_classifications": StoredField("int64", (-1,)),
    "wf_vertex_kept_mask": StoredField("bool", (-1,)),
    "wf_edge_kept_mask": StoredField("bool", (-1,)),
}
OPTIONAL_FIELDS = ("wf_classifications", "wf_vertex_kept_mask", "wf_edge_kept_mask")
ABSENT = "absent"
"""The field that lists the optional fields a scene lacks. Those are stored as empty arrays."""

_ARRAYS = TENSOR_FIELDS | WIREFRAME_FIELDS | {"n_gt_verts": StoredField("int64", ())}
STORED_FIELDS = frozenset({*_ARRAYS, "order_id", ABSENT})


def scene_key(order_id: str) -> str:
    return f"order_{order_id}"


def stored_scene(record: Mapping[str, Any]) -> dict[str, Any]:
    """Validate a featurised or imported record, and convert it to the stored types.

    Raises ValueError, with a message that names the field.
    """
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
            stored[name] = array = coerce_array(value, np.dtype(dtype), shape)
            if not np.isfinite(array).all():
                raise ValueError("it is not finite")
            if name in POINT_FIELDS and not 0 < len(array) == len(stored["scene_xyz"]):
                raise ValueError(f"it has {len(array)} points of {len(stored['scene_xyz'])}")
        except ValueError as error:
            raise ValueError(f"its '{name}' cannot be used: {error}") from None
    return stored
