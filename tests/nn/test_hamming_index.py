import pickle

import numpy as np
import pytest
import torch

from torchpq.nn import HammingIndex, from_state_dict


def test_ubinary_codes_give_the_distances_of_faiss(device):
    faiss = pytest.importorskip("faiss")
    codes = np.packbits(torch.randn(520, 384).numpy() > 0, axis=-1)
    peer, index = faiss.IndexBinaryFlat(384), HammingIndex(384).to(device)
    peer.add(codes[20:])
    index.fit(codes).add(codes[20:])
    distances, _ = index(codes[:20])
    assert distances.dtype == torch.int32
    assert distances.tolist() == peer.search(codes[:20], 10)[0].tolist()


@pytest.mark.parametrize("dim", [1, 13, 64])
def test_unfitted_floats_are_their_sign_bits(device, dim):
    x, index = torch.randn(30, dim), HammingIndex(dim, hash_bits=dim).to(device)
    index.add(x)
    codes = np.packbits(x.numpy() > 0, axis=-1)
    assert index.state_dict()["codes"].tolist() == codes.tolist()
    torch.testing.assert_close(index(codes), index(x.to(device)))


def test_ties_and_the_largest_distance(device):
    index = HammingIndex(8).to(device)
    index.add(torch.tensor([[1], [2], [4], [0], [255]], dtype=torch.uint8))
    distances, ids = index(torch.zeros(1, dtype=torch.uint8, device=device), 6)
    assert (distances.tolist(), ids.tolist()) == ([0, 1, 1, 1, 8, 2**31 - 1], [3, 0, 1, 2, 4, -1])


@pytest.mark.parametrize("hash_bits", [None, 48, 200])
def test_fit_makes_data_far_from_the_origin_searchable(device, hash_bits):
    x = torch.randn(200, 64, device=device) + 1000

    def found(index):
        return (index.add(x) == index(x + 0.1 * torch.randn_like(x))[1][:, 0]).float().mean()

    assert found(HammingIndex(64, hash_bits=hash_bits).to(device)) < 0.1
    assert found(HammingIndex(64, hash_bits=hash_bits).to(device).fit(x)) > 0.95


def test_signed_codes_are_told_how_to_convert(device):
    index, signed = HammingIndex(16).to(device), torch.zeros(3, 2, dtype=torch.int8, device=device)
    for call in (index, index.add, index.fit):
        for codes in (signed, signed.cpu().numpy()):
            with pytest.raises(TypeError, match=r"int8.*\.short\(\) \+ 128\)\.byte\(\)"):
                call(codes)


def test_codes_that_the_index_cannot_use():
    codes = torch.zeros(3, 2, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"uint8 codes.*\[..., 3\], got \[3, 2\]"):
        HammingIndex(24).add(codes)
    with pytest.raises(TypeError, match="float vectors, which refine re-ranks by"):
        HammingIndex(16, refine=2).add(codes)


def test_reconstruct_returns_the_codes(device):
    index, codes = HammingIndex(12).to(device), torch.randint(1, 256, (5, 2), dtype=torch.uint8)
    index.add(codes, [7, 3, 9, 0, 4])
    assert index.reconstruct([[9], [-1]]).tolist() == [[codes[2].tolist()], [[0, 0]]]
    with pytest.raises(ValueError, match="id 1 is not in the index"):
        index.reconstruct([1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dim", [13, 64])
def test_the_little_bit_order_is_kept_by_every_copy(device, dim):
    x, index = torch.randn(30, dim, device=device), HammingIndex(dim, bit_order="little").to(device)
    codes = np.packbits(x.cpu().numpy() > 0, axis=-1, bitorder="little")
    assert index.reconstruct(index.add(x)).tolist() == codes.tolist()
    state = index.state_dict()
    for twin in (
        from_state_dict(state),
        pickle.loads(pickle.dumps(index)),
        torch.jit.script(index),
    ):
        torch.testing.assert_close(twin(x), index(codes))
    with pytest.raises(RuntimeError, match="it has bit_order='little'"):
        HammingIndex(dim).load_state_dict(state)
    with pytest.raises(RuntimeError, match="it has bit_order='big'"):
        index.load_state_dict(HammingIndex(dim).state_dict())
