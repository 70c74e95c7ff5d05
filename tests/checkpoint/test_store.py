"""Writing, finding and reading checkpoints, whatever happens to their files."""

import os
import pickle
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from sksa_train.checkpoint import store
from sksa_train.checkpoint.pieces import Piece, cover_once, flat_pieces
from sksa_train.checkpoint.store import Checkpoint, file_checksum, list_checkpoints, manifest_text, newest_intact
from sksa_train.checkpoint.tensors import _SavePlanner
from sksa_train.checkpoint.writer import CheckpointWriter
from sksa_train.errors import UserError
from sksa_train.parallel.mesh import host_group, join_job

DATA = "__0_0.distcp"


def weight(step):
    return torch.arange(35.0).view(5, 7) + step


def save(root, *steps, keep=1):
    join_job()
    writer = CheckpointWriter(root, host_group("checkpoints"), keep, (), {"tokenizer/vocab.txt": b"abc"})
    for step in steps:
        flat = weight(step).flatten()
        shares = [flat_pieces("w", (5, 7), (5, 7), (0, 0), lo, flat[lo:hi]) for lo, hi in ((0, 10), (10, 35))]
        writer.save(step, (piece for share in shares for piece in share), {"step": step})
        flat.zero_()  # training goes on
    writer.wait()
    return Checkpoint.of_step(root, steps[-1])


def read(checkpoint, name="w", shape=(5, 7)):
    tensor = torch.full(shape, torch.nan)
    checkpoint.tensors.fill([Piece.whole(name, tensor)])
    return tensor


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 5), st.integers(0, 3))
def test_flat_shares_cover_a_tensor_once_and_leave_out_its_padding(shape, n_ranks, padding_rows):
    padded = torch.randn(shape[0] + padding_rows, *shape[1:])
    size = -(-padded.numel() // n_ranks)
    flat, total = torch.cat([padded.flatten(), torch.ones(n_ranks)]), torch.zeros(shape)
    for start in range(0, size * n_ranks, size):
        for piece in flat_pieces("w", shape, padded.shape, [0] * len(shape), start, flat[start : start + size]):
            total[piece.slices] += piece.data
    assert torch.equal(total, padded[: shape[0]])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 5), st.data())
def test_covering_once_agrees_with_counting_each_element(shape, size, data):
    flat = torch.ones(shape).flatten()
    shares = (flat_pieces("w", shape, shape, [0] * len(shape), at, flat[at : at + size]) for at in range(0, 27, size))
    pieces = [piece for share in shares for piece in share]
    assert cover_once(shape, [(piece.offset, piece.data.shape) for piece in pieces])
    offset = data.draw(st.tuples(*(st.integers(0, n) for n in shape)))
    pieces[0] = pieces[0]._replace(offset=offset)  # the volume stays right
    counted = torch.zeros([2 * n for n in shape])
    for piece in pieces:
        counted[piece.slices] += 1
    expected = bool((counted[Piece.whole("w", flat.view(shape)).slices] == 1).all())
    assert cover_once(shape, [(piece.offset, piece.data.shape) for piece in pieces]) == expected


def plans_of_a_wide_tensor(n_ranks):
    shape, size = (400, 1001), -(-400 * 1001 // n_ranks)
    shares = (flat_pieces("w", shape, shape, (0, 0), rank * size, torch.empty(size)) for rank in range(n_ranks))
    return [_SavePlanner(share).create_local_plan() for share in shares]


def test_planning_a_save_is_linear_in_the_ranks():
    def calls(n_ranks):
        plans, counter = plans_of_a_wide_tensor(n_ranks), count()
        sys.setprofile(lambda *_: next(counter))
        try:
            _SavePlanner([]).create_global_plan(plans)
        finally:
            sys.setprofile(None)
        return next(counter)

    assert calls(130) < 11 * calls(13)


@pytest.mark.parametrize("ranks", [[0, 2], [0, 1, 1, 2]])
def test_a_save_with_a_gap_or_an_overlap_is_refused(ranks):
    plans = plans_of_a_wide_tensor(3)
    with pytest.raises(ValueError, match="do not cover w exactly once"):
        _SavePlanner([]).create_global_plan([plans[rank] for rank in ranks])


def test_pytorch_reads_a_checkpoint_by_its_tensors_names(tmp_path):
    loaded = {"w": torch.empty(5, 7)}
    dcp.load(loaded, checkpoint_id=save(tmp_path, 3).folder, no_dist=True)
    assert torch.equal(loaded["w"], weight(3))


def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path, monkeypatch):
    """A copy of the folder before each change to it is what `kill -9` would have left then."""
    root, copies = tmp_path / "checkpoints", []
    save(root, 1)

    def copying_first(change):
        def wrapped(*arguments, **options):
            copies.append(shutil.copytree(root, tmp_path / f"killed{len(copies)}"))
            return change(*arguments, **options)

        return wrapped

    with monkeypatch.context() as patches:
        for name in ("fsync", "rename", "unlink", "rmdir"):
            patches.setattr(os, name, copying_first(getattr(os, name)))
        save(root, 2)
    found = []
    for copy in copies:
        assert not any(checkpoint.damage() for checkpoint in list_checkpoints(copy).values())
        newest = newest_intact(copy, print)
        found.append(newest.state["step"])
        assert torch.equal(read(newest), weight(found[-1]))
        save(copy, found[-1] + 1)
        assert [path.name for path in copy.iterdir()] == [f"step_{found[-1] + 1:08d}"]
    assert found == sorted(found) and found.count(1) >= 5 and found.count(2) >= 5


@pytest.mark.parametrize("name", [DATA, ".metadata", "manifest.json", "tokenizer/vocab.txt"])
@pytest.mark.parametrize("harm", ["missing", "empty", "torn", "flipped", "zeroed"])
def test_a_harmed_file_gives_way_to_the_checkpoint_before(name, harm, tmp_path):
    path, reports = save(tmp_path, 1, 2, keep=2).folder / name, []
    content, half = path.read_bytes(), path.stat().st_size // 2
    path.unlink()
    if harm != "missing":
        flipped = content[:half] + bytes([content[half] ^ 1]) + content[half + 1 :]
        path.write_bytes({"empty": b"", "torn": content[:half], "flipped": flipped}.get(harm, bytes(len(content))))
    assert newest_intact(tmp_path, lambda _, damage: reports.append(damage)).state == {"step": 1}
    assert reports == [f"{path} is missing or damaged"]


def test_with_none_intact_nothing_starts_afresh(tmp_path):
    (save(tmp_path, 1).folder / DATA).unlink()
    with pytest.raises(UserError, match=r"no checkpoint in .* is intact"):
        newest_intact(tmp_path, print)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    save(tmp_path, 1)
    with monkeypatch.context() as patches:
        patches.setattr(store, "FORMAT_VERSION", store.FORMAT_VERSION + 1)
        save(tmp_path, 2, keep=2)
    with pytest.raises(UserError, match="upgrade sksa-train"):
        newest_intact(tmp_path, print)


def test_pruning_spares_a_checkpoint_with_someones_file_in_it_and_a_link(tmp_path):
    (save(tmp_path / "run", 1).folder / "notes.txt").write_text("mine")
    (tmp_path / "run/step_00000002").symlink_to(save(tmp_path / "elsewhere", 2).folder)
    save(tmp_path / "run", 3, 4)
    assert list(list_checkpoints(tmp_path / "run")) == [1, 2, 4]


def rewritten(checkpoint, change):
    """With other metadata and checksums that agree, as someone else's program could write it."""
    path = checkpoint.folder / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(change(metadata) or metadata))
    checksums = {name: file_checksum(checkpoint.folder / name) for name in checkpoint.files}
    (checkpoint.folder / "manifest.json").write_text(manifest_text(checkpoint.state, checksums))
    assert Checkpoint(checkpoint.folder).damage() is None
    return Checkpoint(checkpoint.folder)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_runs_from_the_metadata_or_the_tensors(tmp_path):
    marker = tmp_path / "ran"
    with pytest.raises(UserError, match="not plain checkpoint metadata: it refers to pathlib"):
        read(rewritten(save(tmp_path, 1), lambda _: Touches(marker)))

    checkpoint = save(tmp_path, 2)
    with (checkpoint.folder / DATA).open("wb") as file:
        torch.save(Touches(marker), file)

    def point_at_it(metadata):
        for stored in metadata.storage_data.values():
            stored.offset, stored.length = 0, (checkpoint.folder / DATA).stat().st_size

    with pytest.raises(UserError, match=r"cannot read .*Weights only load failed"):
        read(rewritten(checkpoint, point_at_it))
    assert not marker.exists()


def test_a_checkpoint_reads_nothing_outside_its_folder(tmp_path):
    other = f"../step_00000001/{DATA}"

    def point_outside(metadata):
        for stored in metadata.storage_data.values():
            stored.relative_path = other

    checkpoint = rewritten(save(tmp_path, 1, 2, keep=2), point_outside)
    with pytest.raises(UserError, match="not to a plain file of the checkpoint"):
        read(checkpoint)
    (checkpoint.folder / "manifest.json").write_text(manifest_text({}, checkpoint.files | {other: ""}))
    with pytest.raises(UserError, match="outside the checkpoint"):
        Checkpoint(checkpoint.folder).damage()


def test_a_tensor_is_read_whole_or_not_at_all(tmp_path):
    checkpoint = save(tmp_path, 1)
    with pytest.raises(UserError, match=r"v should be \[5, 7\], but is absent"):
        read(checkpoint, "v")
    with pytest.raises(UserError, match=r"w should be \[5, 6\], but is \[5, 7\]"):
        read(checkpoint, shape=(5, 6))
    with pytest.raises(UserError, match="its chunks of w do not make up the tensor"):
        read(rewritten(checkpoint, lambda metadata: metadata.state_dict_metadata["w"].chunks.__delitem__(1)))
