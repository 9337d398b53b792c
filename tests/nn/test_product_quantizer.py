import pytest
import torch
from torch.nn.functional import mse_loss

import reference
from nn.helpers import DIM, assert_same, vectors
from torchpq.nn import ProductQuantizer


@pytest.mark.parametrize("rotate", [False, True])
def test_values_loss_and_gradients(device, rotate):
    quantizer = ProductQuantizer(DIM, 3, 5, rotate=rotate, commitment=0.4)
    quantizer.to(device).fit(vectors(200, 0))
    x = vectors(8, 1, device).view(2, 4, DIM).requires_grad_()
    rotation = quantizer.rotation if rotate else torch.eye(DIM, device=device)
    codes = reference.pq_encode(x.detach() @ rotation.T, quantizer.codebook.detach())
    decoded = reference.pq_decode(codes, quantizer.codebook) @ rotation
    expected_loss = mse_loss(decoded, x.detach()) + 0.4 * mse_loss(x, decoded.detach())

    quantized, indices, loss = quantizer(x)
    assert_same((quantizer.encode(x), indices), (codes, reference.unpack_codes(codes, 3, 5)))
    assert_same(quantized, quantizer.decode(codes))
    torch.testing.assert_close((quantized, loss), (decoded, expected_loss))
    leaves, upstream = (x, quantizer.codebook), torch.randn_like(x)
    torch.testing.assert_close(
        torch.autograd.grad(loss, leaves), torch.autograd.grad(expected_loss, leaves)
    )
    assert_same(
        torch.autograd.grad(quantized, leaves, upstream, allow_unused=True), (upstream, None)
    )


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_it_trains_from_a_codebook_set_by_hand(device, dtype):
    quantizer, x = ProductQuantizer(DIM, 4, 3).to(device), vectors(200, 0, device)
    torch.nn.init.normal_(quantizer.codebook, std=0.05)
    encoder = torch.nn.Linear(DIM, DIM, device=device)
    optimizer = torch.optim.Adam([*quantizer.parameters(), *encoder.parameters()], 0.03)
    errors = []
    for _ in range(40):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            quantized, _, loss = quantizer(encoder(x))
        errors.append(mse_loss(quantized.float(), x))
        optimizer.zero_grad()
        (errors[-1] + loss).backward()
        optimizer.step()
    assert (quantized.dtype, loss.dtype) == (dtype or torch.float32, torch.float32)
    assert errors[-1] < 0.5 * errors[0]


def test_weights_for_rows_and_for_sub_vectors(device):
    x = torch.tensor([[0.0, 0], [2, 2], [100, 100]])

    def codewords(weights):
        quantizer = ProductQuantizer(2, 2, 1).to(device).fit(x, weights=weights)
        return quantizer.codebook.detach().flatten(1).sort().values.cpu()

    torch.testing.assert_close(codewords([1, 3, 1]), torch.tensor([[1.5, 100], [1.5, 100]]))
    each = torch.tensor([[1, 1], [3, 1], [1, 0]])
    torch.testing.assert_close(codewords(each), torch.tensor([[1.5, 100], [0, 2]]))
    no_preference = each * torch.tensor([1, 0])
    torch.testing.assert_close(codewords(no_preference), torch.tensor([[1.5, 100], [1, 100]]))
    with pytest.raises(ValueError, match=r"weights must have shape \[3\] or \[3, 2\], got \[2\]"):
        codewords([1, 1])


def test_a_rotation_is_orthogonal_and_lowers_the_error(device):
    x = vectors(1000, 0, device) * torch.tensor([3.0] * 3 + [0.3] * 9, device=device)
    plain, rotating = (
        ProductQuantizer(DIM, 4, 4, rotate=r).to(device).fit(x) for r in (False, True)
    )
    identity = torch.eye(DIM, device=device)
    torch.testing.assert_close(rotating.rotation @ rotating.rotation.T, identity)
    assert rotating(x)[2] < 0.5 * plain(x)[2]


def test_codes_above_eight_bits(device):
    x = torch.arange(512.0, device=device)[:, None]
    quantizer = ProductQuantizer(1, 1, 9).to(device).fit(x)
    assert_same(quantizer(x)[0], x)
    assert quantizer.encode(x).shape == (512, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_casting_casts_the_codebook_but_not_the_rotation(device, dtype):
    quantizer = ProductQuantizer(DIM, 4, 2, rotate=True).to(device, dtype).fit(vectors(50, 0))
    x = vectors(3, 1, device).to(dtype)
    assert (quantizer.codebook.dtype, quantizer.rotation.dtype) == (dtype, torch.float32)
    assert quantizer(x)[0].dtype == quantizer.decode(quantizer.encode(x)).dtype == dtype


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("rotate", [False, True])
def test_a_padded_batch_is_as_its_unpadded_rows(device, rotate):
    quantizer = ProductQuantizer(DIM, 3, 3, rotate=rotate).to(device).fit(vectors(50, 0))
    mask = torch.tensor([[1, 1, 0, 0], [1, 0, 1, 1]], device=device).bool()
    x = vectors(8, 1, device).view(2, 4, DIM).masked_fill(~mask[..., None], torch.nan)
    leaves = x.requires_grad_(), quantizer.codebook
    (quantized, indices, loss), alone = quantizer(x, mask), quantizer(x[mask])
    torch.testing.assert_close((quantized[mask], indices[mask], loss), alone)
    assert not quantized[~mask].any()
    assert (indices[~mask] == -1).all()
    torch.testing.assert_close(
        torch.autograd.grad(loss + quantized.sum(), leaves),
        torch.autograd.grad(alone[2] + alone[0].sum(), leaves),
    )
    assert quantizer(x, torch.zeros_like(mask))[2] == 0
    assert_same(quantizer(x, mask.cpu().numpy()), (quantized, indices, loss))
    torch.testing.assert_close(torch.jit.script(quantizer)(x, mask), (quantized, indices, loss))
    with pytest.raises(TypeError, match="mask must be bool"):
        quantizer(x, mask.long())
    with pytest.raises(ValueError, match=r"mask must have the shape .* \[2, 4\], got \[4\]"):
        quantizer(x, mask[0])
