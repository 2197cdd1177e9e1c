"""Turning a variable's stored numbers into its values, with NaN where CF marks them as missing.

xarray unpacks them, and masks `_FillValue` and `missing_value`. It leaves the rest of CF's missing
data, which is masked here as netCDF4 masks it: the valid range, and the type's default fill value.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

_XARRAY_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")


def unpack(variable: xr.Variable, stored: NDArray[Any]) -> NDArray[Any]:
    """The values that xarray gives for some of a variable's stored numbers."""
    if not (attributes := _xarray_attributes(variable)):
        return stored
    flat = xr.Dataset({"values": ("cells", stored.reshape(-1), attributes)})
    decoded = xr.decode_cf(flat, decode_times=False, decode_timedelta=False)
    return decoded["values"].values.reshape(stored.shape)


def is_packed(variable: xr.Variable) -> bool:
    keys = {*variable.attrs, *variable.encoding}
    return "scale_factor" in keys or "add_offset" in keys


class MissingData:
    """Finds the cells of one variable that netCDF4 masks, and xarray does not.

    Args:
        variable: As it is stored, or as xarray has decoded it for a user.
        default_fill: What an unwritten cell holds, if the variable declares no fill value.
    """

    def __init__(self, variable: xr.Variable, default_fill: Any = None) -> None:
        attributes, encoding = variable.attrs, variable.encoding
        self._stored_type = np.dtype(encoding.get("dtype", variable.dtype))
        self._is_unsigned = (attributes | encoding).get("_Unsigned") in ("true", "True")
        self._repack = None
        if "scale_factor" in encoding or "add_offset" in encoding:
            self._repack = encoding.get("add_offset", 0), encoding.get("scale_factor", 1)
        self._default_fill = None if "_FillValue" in attributes | encoding else default_fill
        # xarray does not apply `_Unsigned` to `missing_value`, and so would not find it.
        marks = [self._default_fill, (attributes | encoding).get("missing_value")]
        marks = marks if self._is_unsigned else marks[:1]
        self._marks = [each for each in map(self._as_stored, marks) if each is not None]
        self.ignored: list[str] = []
        """The attributes that do not fit the stored type, which netCDF4 also ignores."""
        if "missing_value" in attributes and not self._is_usable(attributes):
            self.ignored.append("missing_value")
        limits = {}
        for name in (name for name in _RANGE_ATTRIBUTES if name in attributes):
            # A computation drops the encoding, and leaves limits in the units from before it.
            is_stale = "dtype" not in encoding
            if (limit := self._as_stored(attributes[name])) is None or is_stale:
                self.ignored.append(name)
            else:
                limits[name] = limit
        self._low, self._high = (limits.get(name, [None])[0] for name in _RANGE_ATTRIBUTES[1:])
        if len(limits.get("valid_range", ())) == 2:
            self._low, self._high = limits["valid_range"]
        self._may_be_unpacked = is_packed(variable) and any(
            np.asarray(attributes[name]).dtype.kind == "f" != self._stored_type.kind
            for name in limits
        )
        self.is_possible = bool(limits or self._marks)
        self.is_stored_plainly = not self.is_possible and not _xarray_attributes(variable)
        """Whether the stored numbers are the values."""

    def find(self, stored: NDArray[Any], values: NDArray[Any]) -> NDArray[np.bool_]:
        """The missing cells of one field, given its stored numbers and what `unpack` made of it."""
        if self._repack:
            stored = (stored.astype(np.float64) - self._repack[0]) / self._repack[1]
            stored = stored if self._stored_type.kind == "f" else np.rint(stored)
        elif self._is_unsigned and stored.dtype.kind == "i":
            stored = stored.astype(f"u{stored.dtype.itemsize}")
        missing = self._outside(stored)
        if self._may_be_unpacked:
            # CF states the limits in packed units, but some reanalyses state them as floats in the
            # data's units. Applied to the packed numbers, those would mask most of a field.
            has_value = values == values
            if (missing & has_value).sum() > max(has_value.sum() / 2, self._outside(values).sum()):
                missing = self._outside(values)
        for mark in (mark for each in self._marks for mark in each):
            missing |= stored == mark
        return missing

    def is_unwritten(self, stored: NDArray[Any]) -> bool:
        """Whether any of these numbers is the default fill value."""
        is_number = stored.dtype.kind in "fiu" and self._default_fill is not None
        return is_number and np.array(self._default_fill, self._stored_type) in stored

    def _is_usable(self, attributes: Mapping[Any, Any]) -> bool:
        """Whether the cells that `missing_value` means are masked, by it or by `_FillValue`."""
        given = np.ravel(attributes["missing_value"])
        if given.dtype.kind not in "fiu":
            return False
        fill = attributes.get("_FillValue", np.nan)
        others = given[~np.isclose(given, fill) & ~np.isnan(given)]
        return not others.size or self._as_stored(others) is not None

    def _outside(self, numbers: NDArray[Any]) -> NDArray[np.bool_]:
        outside = np.zeros(numbers.shape, bool)
        if self._low is not None:
            outside |= numbers < self._low
        if self._high is not None:
            outside |= numbers > self._high
        return outside

    def _as_stored(self, attribute: object) -> NDArray[Any] | None:
        """An attribute in the stored type, or None if that would change it."""
        given = np.ravel(np.asarray(attribute))
        if given.dtype.kind not in "fiu" or not given.size:
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            cast = given.astype(self._stored_type)
        if not np.array_equal(cast, given):
            return None
        is_signed = self._stored_type.kind == "i"
        return cast.astype(f"u{cast.dtype.itemsize}") if self._is_unsigned and is_signed else cast


def _xarray_attributes(variable: xr.Variable) -> dict[str, Any]:
    """The attributes with which xarray would change a variable's values, if there are any."""
    attributes = {k: v for k, v in variable.attrs.items() if k in _XARRAY_ATTRIBUTES}
    only_nan = all(isinstance(v, float | np.floating) and v != v for v in attributes.values())
    return {} if only_nan or variable.dtype.kind not in "fiu" else attributes
