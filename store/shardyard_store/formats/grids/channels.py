"""Selecting a grid's channels by name, such as `thetao_0`, `z@500` or `zos`, or by preset."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches

from shardyard_store.errors import UsageError
from shardyard_store.formats.grids.forcings import FORCINGS

Names = str | Sequence[str] | None
"""A preset, one channel or a list of channels. None selects the default."""
OCEAN_VARIABLES = ("uo", "vo", "thetao", "so")

_ANOMALIES = "_anomalies"


def _levels(count: int, *variables: str) -> tuple[str, ...]:
    return tuple(f"{variable}_{level}" for variable in variables for level in range(count))


_PRESETS = {
    "prognostic": {
        "thermo_dynamic_all": (*_levels(19, *OCEAN_VARIABLES), "zos"),
        "thermo_dynamic_5": (*_levels(5, *OCEAN_VARIABLES), "zos"),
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


def at_level(variable: str, level: float) -> str:
    """The name of a variable's channel at a level, such as `z@500`."""
    return f"{variable}@{level:g}"


def canonical_name(name: str) -> str:
    """Spell a level's value as `at_level` does, so that `z@500.0` is `z@500`."""
    variable, _, level = name.rpartition("@")
    with suppress(ValueError):
        return at_level(variable, float(level)) if variable else name
    return name


def choose_channels(
    prognostic: Names,
    boundary: Names,
    present: Collection[str],
    where: str,
    *,
    derive: bool,
    explain: Callable[[str], None] = lambda name: None,
) -> Channels:
    """Expand presets and defaults, and check each name against the `present` channels.

    With `derive`, a boundary channel may also be a computed forcing, or `X_anomalies` for a present
    channel X. `where` names the data in errors. `explain` may raise a better error for a name that
    is not present.
    """
    if boundary is None:
        is_preset = prognostic is None or str(prognostic) in _PRESETS["prognostic"]
        has_default = all(name in present for name in _PRESETS["boundary"]["tau_hfds"])
        boundary = "tau_hfds" if is_preset or has_default else ()
    derived = [*FORCINGS, *(name + _ANOMALIES for name in present)] if derive else []
    prognostic = "thermo_dynamic_all" if prognostic is None else prognostic
    channels = Channels(
        expand_names("prognostic", prognostic, present, where, explain=explain),
        expand_names("boundary", boundary, present, where, derived, explain),
    )
    if not channels.prognostic:
        raise UsageError("`prognostic` is empty. Name at least one channel.")
    for index, name in enumerate(channels.names):
        if name in channels.names[:index]:
            raise UsageError(f"The channel '{name}' is named twice. Name each one once.")
    return channels


def expand_names(
    kind: str,
    given: str | Sequence[str],
    present: Collection[str],
    where: str,
    derived: Collection[str] = (),
    explain: Callable[[str], None] = lambda name: None,
) -> tuple[str, ...]:
    """The names that the parameter `kind` gives, each of which must be `present` or `derived`."""
    presets = _PRESETS.get(kind, {})
    if not isinstance(given, Sequence) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"`{kind}` must be a preset or a list of channels, not {given!r}.")
    names = presets.get(given, (given,)) if isinstance(given, str) else tuple(given)
    names = tuple(map(canonical_name, names))
    for name in names:
        if name in present or name in derived:
            continue
        explain(name)
        choices = [*present, *(each for each in derived if "_anom" in name or each in FORCINGS)]
        choices += presets if given == name else ()
        near = get_close_matches(name, choices, n=5) or choices[:20]
        asked = f"the preset '{given}'" if str(given) in presets else f"`{kind}`"
        raise UsageError(
            f"{where} has no channel '{name}', which {asked} names. "
            f"The nearest names: {', '.join(near) or 'none'}."
        )
    return names
