"""The ops of ``torch.ops.torchpq``, each with its typed twin, fake kernel and vmap rule.

Floating-point inputs are float32, float16 or bfloat16, with any strides, and are summed in float32.
No output has a ``grad_fn``. A ``codebook`` is ``[M, 2**bits, dsub]``, and ``codes`` are uint8
``[..., ceil(M * bits / 8)]``, least significant bit first.
"""
