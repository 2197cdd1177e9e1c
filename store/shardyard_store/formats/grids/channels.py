"""Selecting a grid's channels by name, such as `thetao_0` or `zos`, or by preset."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from shardyard_store.errors import UsageError

Names = str | Sequence[str] | None
"""A preset, one channel or a list of channels. None selects the default."""

_ANOMALIES = "_anomalies"


def _levels(count: int, *variables: str) -> tuple[str, ...]:
    return tuple(f"{variable}_{level}" for variable in variables for level in range(count))


_PRESETS = {
    "prognostic": {
        "thermo_dynamic_all": (*_levels(19, "uo", "vo", "thetao", "so"), "zos"),
        "thermo_dynamic_5": (*_levels(5, "uo", "vo", "thetao", "so"), "zos"),
        "thermo_all": (*_levels(19, "thetao", "so"), "zos"),
        "thetao_1": ("thetao_0",),
    },
    "boundary": {
        "tau_hfds": ("tauuo", "tauvo", "hfds"),
        "tau_hfds_hfds_anom": ("tauuo", "tauvo", "hfds", "hfds_anomalies"),
        "hfds": ("hfds",),
    },
}


@dataclass(frozen=True)
class Channels:
    """The names of the predicted (prognostic) and the forcing (boundary) channels."""

    prognostic: tuple[str, ...]
    boundary: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """All names, in the order of the channel axis."""
        return self.prognostic + self.boundary


def base_channel(name: str) -> str:
    """The base channel of an anomaly channel: `hfds` for `hfds_anomalies`. Others are unchanged."""
    return name.removesuffix(_ANOMALIES)


def choose_channels(
    prognostic: Names, boundary: Names, present: Collection[str], where: str, *, derive: bool
) -> Channels:
    """Expand presets and defaults, and check each name against the `present` channels.

    With `derive`, a boundary channel may also be `X_anomalies` for a present channel X. `where`
    names the data in errors.
    """
    if boundary is None:
        is_preset = prognostic is None or str(prognostic) in _PRESETS["prognostic"]
        has_default = all(name in present for name in _PRESETS["boundary"]["tau_hfds"])
        boundary = "tau_hfds" if is_preset or has_default else ()
    derived = [name + _ANOMALIES for name in present if derive]
    prognostic = "thermo_dynamic_all" if prognostic is None else prognostic
    channels = Channels(
        _expand("prognostic", prognostic, present, (), where),
        _expand("boundary", boundary, present, derived, where),
    )
    if not channels.prognostic:
        raise UsageError("`prognostic` is empty. Name at least one channel.")
    for index, name in enumerate(channels.names):
        if name in channels.names[:index]:
            raise UsageError(f"The channel '{name}' is named twice. Name each one once.")
    return channels


def _expand(
    kind: str,
    given: str | Sequence[str],
    present: Collection[str],
    derived: Collection[str],
    where: str,
) -> tuple[str, ...]:
    presets = _PRESETS[kind]
    if not isinstance(given, Sequence) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"`{kind}` must be a preset or a list of channels, not {given!r}.")
    names = presets.get(given, (given,)) if isinstance(given, str) else tuple(given)
    for name in names:
        if name in present or name in derived:
            continue
        choices = [*present, *(derived if "_anom" in name else ())]
        choices += presets if given == name else ()
        near = get_close_matches(name, choices, n=5) or choices[:20]
        asked = f"the preset '{given}'" if str(given) in presets else f"`{kind}`"
        raise UsageError(
            f"{where} has no channel '{name}', which {asked} names. "
            f"The nearest names: {', '.join(near) or 'none'}."
        )
    return names
