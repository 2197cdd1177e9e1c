"""Synthetic clips in HumanML3D's layout. Each feature is a sine wave, not a real motion."""

from pathlib import Path

import numpy as np

_FEATURES, _FPS = 263, 20
_GAITS = {"strolls": 0.5, "walks": 1.0, "runs": 2.5}
"""The frequency of each gait, in Hz."""
_SPLITS = {"train": range(48), "val": range(48, 54), "test": range(54, 60)}


def write_motion(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name in ("new_joint_vecs", "texts"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    clips = []
    for split, numbers in _SPLITS.items():
        (folder / f"{split}.txt").write_text("".join(f"{number:06d}\n" for number in numbers))
        for number in numbers:
            verb, pace = list(_GAITS.items())[number % len(_GAITS)]
            seconds = np.arange(rng.integers(40, 200))[:, None] / _FPS
            phases = np.linspace(0, 1, _FEATURES) + rng.uniform()
            clips.append(np.sin(2 * np.pi * (pace * seconds + phases)).astype(np.float32))
            np.save(folder / f"new_joint_vecs/{number:06d}.npy", clips[-1])
            (folder / f"texts/{number:06d}.txt").write_text(
                f"a person {verb}#a/DET person/NOUN {verb}/VERB#0.0#0.0\n"
                f"someone {verb}#someone/PRON {verb}/VERB#0.0#0.0\n"
            )
    frames = np.concatenate(clips)
    np.save(folder / "Mean.npy", frames.mean(axis=0))
    np.save(folder / "Std.npy", frames.std(axis=0))
