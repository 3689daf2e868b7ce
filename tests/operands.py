"""Inputs for the FP8 ops, and what they should give."""

import torch

E4M3 = torch.float8_e4m3fn


def blocks(size):
    return -(-size // 128)


def exact(m, n, k, device="cuda", seed=0):
    """Small integers with power-of-two scales: every partial sum is exact in any order."""
    generator = torch.Generator(device).manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high + 1, shape, generator=generator, device=device).float()

    a, b = integers(-2, 2, m, k).to(E4M3), integers(-2, 2, n, k).to(E4M3)
    a_scale, b_scale = (2 ** integers(-2, 1, rows, blocks(k)) for rows in (m, blocks(n)))
    return a, a_scale, b, b_scale


def scaled_exact(m, n, k, dtype, seed=0):
    """Return scaled_gemm's operands, on which every partial sum is exact in any order."""
    generator = torch.Generator("cuda").manual_seed(seed)

    def integers(most, *shape):
        return torch.randint(-most, most + 1, shape, generator=generator, device="cuda").float()

    a, b = (integers(2 if dtype == E4M3 else 30, rows, k).to(dtype) for rows in (m, n))
    return a, 2 ** integers(1, m, 1), b, 2 ** integers(2, n, 1)


def scaled_product(a, a_scale, b, b_scale):
    return (a.double() * a_scale) @ (b.double() * b_scale).T


def random(m, n, k, device="cuda", seed=0):
    """Values that fill e4m3's range, as quantization leaves them."""
    generator = torch.Generator(device).manual_seed(seed)

    def values(rows):
        normal = torch.randn(rows, k, generator=generator, device=device)
        return (normal * 140).clamp(-448, 448).to(E4M3)

    def scales(rows):
        return (torch.rand(rows, blocks(k), generator=generator, device=device) + 0.5) / 140

    return values(m), scales(m), values(n), scales(blocks(n))


def dequantize(q, scale, block_rows):
    full = scale.double().repeat_interleave(block_rows, -2).repeat_interleave(128, -1)
    return q.double() * full[..., : q.shape[-2], : q.shape[-1]]


def product(a, a_scale, b, b_scale):
    return dequantize(a, a_scale, 1) @ dequantize(b, b_scale, 128).T


def quantized(x, block_rows, power_of_two=False):
    """quantize_fp8 in plain torch, on the CPU, whose fp32 division rounds correctly."""
    *batch, rows, columns = x.shape
    padded = torch.nn.functional.pad(x.cpu().float(), (0, -columns % 128, 0, -rows % block_rows))
    tiles = padded.reshape(*batch, -1, block_rows, blocks(columns), 128)
    scale = tiles.abs().amax((-3, -1), keepdim=True).clamp_min(1e-4) / torch.tensor([448.0])
    if power_of_two:
        scale = torch.exp2(scale.double().log2().ceil()).float()
    q = (tiles / scale).clamp(-448, 448).reshape(padded.shape)[..., :rows, :columns]
    return q.to(E4M3).to(x.device), scale[..., 0, :, 0].to(x.device)


def column_major(scale):
    """DeepGEMM's layout: M contiguous and padded to 16 bytes. The padding holds NaN."""
    rows, columns = scale.shape
    padded = scale.new_full((columns, -(-rows // 4) * 4), torch.nan)
    return padded.T[:rows].copy_(scale)


def framed(matrix, margin=16):
    """A copy inside a larger buffer whose other bytes are all ones: NaN in every float type."""
    rows, columns = matrix.shape
    shape = rows + 2 * margin, (columns + 2 * margin) * matrix.element_size()
    buffer = torch.full(shape, 0xFF, dtype=torch.uint8, device=matrix.device).view(matrix.dtype)
    return buffer[margin : margin + rows, margin : margin + columns].copy_(matrix), buffer


def frame_is_intact(buffer, margin=16):
    outside = buffer.clone().view(torch.uint8)
    side = margin * buffer.element_size()
    outside[margin:-margin, side:-side] = 0xFF
    return bool((outside == 0xFF).all())


def same_bits(left, right):
    raw = [
        tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8)
        for tensor in (left, right)
    ]
    return left.shape == right.shape and left.dtype == right.dtype and torch.equal(*raw)
