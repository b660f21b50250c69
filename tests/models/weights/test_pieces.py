"""Tensors that workers store between them."""

import itertools
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tunewell.models.weights import pieces, shards


def store(folder, whole, cuts):
    padded = torch.cat([whole.flatten(), torch.zeros(40)])
    for worker, (start, stop) in enumerate(itertools.pairwise([0, *sorted(cuts), len(padded)])):
        own = pieces.piece("layer.0/exp_avg", padded[start:stop], start, whole.shape)
        shards.write(Path(folder), f"part-{worker}", own)
    return sorted(Path(folder).iterdir())


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.lists(st.integers(0, 40), max_size=4),
    st.integers(0, 70),
    st.integers(0, 70),
)
def test_any_division_reads_back_whole_and_in_any_stretch(shape, cuts, start, length):
    whole = torch.arange(float(torch.Size(shape).numel())).view(shape)
    with tempfile.TemporaryDirectory() as folder:
        joined = pieces.Joined(store(folder, whole, cuts))
        assert list(joined) == ["layer.0/exp_avg"] and torch.equal(joined["layer.0/exp_avg"], whole)
        stretch = joined.stretch("layer.0/exp_avg", start, start + length)
        assert torch.equal(stretch, whole.flatten()[start : start + length])


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_piece_is_never_read_as_a_shorter_tensor(tmp_path, lost):
    files = store(tmp_path, torch.ones(4, 3), [4, 8])
    del files[lost]
    with pytest.raises(ValueError, match=r"a piece of layer\.0/exp_avg is missing"):
        pieces.Joined(files)
