"""KVCodec by itself. tests/kv has it in a model."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from nn.helpers import assert_same
from torchpq.nn import KVCodec, from_state_dict

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def random_codec(device="cpu"):
    codec = KVCodec(2, 2, 8, 4)
    for side in ("key", "value"):
        getattr(codec, f"{side}_codebook").normal_()
        getattr(codec, f"{side}_offset").normal_(std=0.1)
        transform = getattr(codec, f"{side}_transform").normal_(std=0.1)
        transform += torch.eye(transform.size(-1))
        getattr(codec, f"{side}_basis").copy_(transform.inverse())
    codec._set_fit()
    return codec.to(device)


def attention_arguments(codec, device="cpu"):
    keys, values, queries = (
        torch.randn(3, *shape, device=device) for shape in ((2, 20, 8), (2, 20, 4), (6, 2, 8))
    )
    bounds = torch.tensor([[2] * 3, [17] * 3], device=device)
    return 1, queries, *codec.encode(1, keys, values), *bounds


def test_it_attends_to_what_it_decodes(device):
    codec = random_codec(device)
    _, queries, *codes, _, _ = arguments = attention_arguments(codec, device)
    keys, values = (x[:, :, 2:17] for x in codec.decode(1, *codes))
    wanted = scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
    torch.testing.assert_close(codec(*arguments)[0], wanted, atol=1e-4, rtol=1e-4)


def test_codes_name_the_nearest_codewords_after_the_transform(device):
    codec, keys = random_codec(device), torch.randn(3, 2, 20, 8, device=device)
    parts = (keys @ codec.key_transform[1] + codec.key_offset[1]).view(3, 2, 20, 2, 1, 4)
    wanted = (parts - codec.key_codebook[1][:, None]).square().sum(-1).argmin(-1)
    assert_same(codec.encode(1, keys, keys[..., :4])[0].long(), wanted)


def test_it_is_saved_cast_scripted_compiled_and_exported(device):
    codec = random_codec(device)
    arguments = attention_arguments(codec, device)
    wanted = codec(*arguments)
    for twin in (
        from_state_dict(codec.state_dict()),
        pickle.loads(pickle.dumps(codec)),
        copy.deepcopy(codec).half(),
        torch.jit.script(codec),
        torch.compile(codec, backend="aot_eager", fullgraph=True),
        torch.export.export(codec, arguments).module(),
    ):
        torch.testing.assert_close(twin(*arguments), wanted)
    assert_same(codec(1, *(x.cpu().numpy() for x in arguments[1:])), wanted)


def test_bad_arguments():
    codec, keys = random_codec(), torch.randn(3, 2, 5, 8)
    with pytest.raises(
        ValueError, match=r"values must have shape \[B, 2, N, 4\], got \[3, 2, 5, 8"
    ):
        codec.encode(0, keys, keys)
    with pytest.raises(ValueError, match=r"queries must have shape \[B, a multiple of 2, N, 8\]"):
        codec(0, keys[:, :1], *attention_arguments(codec)[2:])
    with pytest.raises(RuntimeError, match="not fitted"):
        KVCodec(1, 2, 8, 8).encode(0, keys, keys)
    with pytest.raises(ValueError, match="key_dim must be a multiple of 8 at 1 bits, got 20"):
        KVCodec(1, 1, 20, 8, 1)
