import cmath
import math
from collections import Counter

import numpy as np
import pytest
import torch

from shardyard_loaders import Loader, Trajectories
from shardyard_store import ShardyardError
from tests.loaders import data
from tests.loaders.data import ACTION_STATS, as_array, flat_keys, frames, pixels, write_trajectories

LENGTHS = [14, 4, 1, 5]


@pytest.fixture(scope="module")
def recon(tmp_path_factory):
    return write_trajectories(tmp_path_factory.mktemp("recon"), frames(LENGTHS))


def test_every_sample_follows_its_definition(recon):
    poses = {(row["traj_id"], row["frame_idx"]): row for row in frames(LENGTHS)}
    dataset, offsets = Trajectories(recon, split="train"), Counter()
    assert flat_keys(Loader(dataset, 4, shuffle=False)) == [
        *(f"run0/{t}" for t in range(3, 13)),
        "run3/3",
    ]
    for batch in Loader(dataset, 11, steps_per_epoch=60, workers=0):
        assert batch["context_frames"].shape == (11, 4, 3, 8, 12)
        for key, image, context, action, [time] in zip(*batch.values(), strict=True):
            run, now, offset = int(key[3]), int(key[5:]), round(float(time) * 128)
            offsets[key, offset] += 1
            assert np.array_equal(as_array(image), pixels(100 * run + now + offset))
            for back, frame in enumerate(context.flip(0)):
                assert np.array_equal(as_array(frame), pixels(100 * run + now - back))
            a, b = poses[key[:4], now], poses[key[:4], now + offset]
            move = complex(b["position_x"] - a["position_x"], b["position_y"] - a["position_y"])
            local = move * cmath.exp(-1j * a["yaw"]) / 0.25
            turn = cmath.phase(cmath.exp(1j * (b["yaw"] - a["yaw"])))
            expected = [(local.real + 2.5) / 3.75 - 1, local.imag / 4, turn]
            assert action.tolist() == pytest.approx(expected, abs=1e-5)
    for key, most in (("run0/3", 8), ("run0/10", 3), ("run0/12", 1), ("run3/3", 1)):
        assert {offset for each, offset in offsets if each == key} == set(range(1, most + 1))


def test_a_move_worked_out_by_hand(tmp_path):
    image = {"image": data.encoded(pixels(0)), "traj_id": 7}
    rows = [
        image | {"frame_idx": 10, "position_x": 1.0, "position_y": 1.0, "yaw": math.pi / 2},
        image | {"frame_idx": 11, "position_x": 0.0, "position_y": 3.5, "yaw": -math.pi / 2},
    ]
    write_trajectories(tmp_path, rows)
    [item] = Trajectories(tmp_path, context_size=1, metric_waypoint_spacing=0.5)
    # 2.5 m ahead and 1 m to the left, which is 5 and 2 waypoints; a half turn wraps to -pi.
    assert item["action"].tolist() == pytest.approx([1.0, 0.5, -math.pi])
    assert (item["key"], item["rel_time"].tolist()) == ("7/10", [1 / 128])


def test_all_frames_of_a_sample_get_the_same_randomness(recon):
    [batch] = Loader(Trajectories(recon, transform=lambda _: torch.rand(1)), 11, workers=0)
    assert torch.equal(batch["context_frames"], batch["image"][:, None].expand(-1, 4, -1))
    assert len(batch["image"].unique()) == 11


def test_a_release_whose_sample_table_holds_the_poses(recon, tmp_path):
    rows = {f"{n:03d}": row for n, row in enumerate(frames(LENGTHS))}
    samples = {key: {"png": row.pop("image")} for key, row in rows.items()}
    data.write_release(tmp_path, "recon", [samples], {"task": "none"}, rows)
    released = Trajectories("recon", store=tmp_path, action_stats=ACTION_STATS)
    [ours], [theirs] = (Loader(each, 11, workers=0) for each in (released, Trajectories(recon)))
    assert all(torch.equal(ours[name], theirs[name]) for name in ("image", "action"))
    with pytest.raises(ShardyardError, match="Pass action_stats="):
        Trajectories("recon", store=tmp_path)


def test_bad_input_is_named(recon, tars, tmp_path):
    with pytest.raises(ShardyardError, match="Lower context_size"):
        Trajectories(recon, context_size=14)
    with pytest.raises(ShardyardError, match="a range is empty"):
        Trajectories(recon, action_stats=ACTION_STATS | {"max": [5, -4]})
    with pytest.raises(ShardyardError, match="has no column 'traj_id'"):
        Trajectories(tars)
    rows = frames([6])
    with pytest.raises(ShardyardError, match="of the trajectory 'run0' twice"):
        Trajectories(write_trajectories(tmp_path / "twice", [*rows, rows[0]]))
    headless = [{name: v for name, v in row.items() if name != "yaw"} for row in rows]
    with pytest.raises(ShardyardError, match="no column 'yaw'"):
        Trajectories(write_trajectories(tmp_path / "headless", headless))
    lost = [row | {"yaw": math.nan} for row in rows]
    with pytest.raises(ShardyardError, match="a pose of the sample 'run0/3'"):
        Trajectories(write_trajectories(tmp_path / "lost", lost))[0]


def test_frame_numbers_written_as_text_are_refused(tmp_path):
    rows = [row | {"frame_idx": str(row["frame_idx"])} for row in data.frames([12])]
    with pytest.raises(ShardyardError, match=r"'frame_idx' of .* not numbers"):
        Trajectories(data.write_trajectories(tmp_path, rows), "train")
