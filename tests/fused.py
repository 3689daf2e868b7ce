"""Plain torch in fp64 for the fused ops. They run on any device."""

import torch


def normalized(x, weight, eps):
    x = x.double()
    if weight is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()


def rotated(x, angles, interleaved):
    """Rotate [tokens, heads, dim] by each token's row of cosines and sines."""
    x, (cos, sin) = x.double().clone(), angles.double()[:, None].chunk(2, -1)
    rope = x[..., : angles.shape[1]]
    first, second = (rope[..., 0::2], rope[..., 1::2]) if interleaved else rope.chunk(2, -1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return x


def _best(values, count):
    """Return the indices of the largest values. Ties go to the lowest index."""
    return values.sort(descending=True, stable=True).indices[..., :count]


def scores_and_merits(x, router):
    """Return each expert's score, and what it is ranked by, which is -inf outside the groups."""
    logits = x.double() if router.weight is None else x.double() @ router.weight.double().T
    logits = logits if router.bias is None else logits + router.bias
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    merits = logits if router.selection_bias is None else scores + router.selection_bias
    groups = merits.unflatten(1, (router.groups, -1))
    counted = 1 if router.selection_bias is None else min(2, groups.shape[2])
    chosen = _best(groups.topk(counted).values.sum(-1), router.top_groups)
    kept = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter(1, chosen, True)
    return scores, groups.where(kept[..., None], -torch.inf).flatten(1)


def weights_of(scores, ids, router):
    weights = scores.gather(1, ids.long())
    return router.scale * weights / (weights.sum(1, keepdim=True) if router.renormalize else 1)


def routed(x, router, is_padding=None):
    scores, merits = scores_and_merits(x, router)
    ids = _best(merits, router.top_k)
    weights = weights_of(scores, ids, router)
    shared = (scores.shape[1] + torch.arange(router.shared_experts, device=x.device)).expand(
        len(x), -1
    )
    weights, ids = torch.cat([weights, torch.ones_like(shared)], 1), torch.cat([ids, shared], 1)
    if is_padding is not None:
        weights[is_padding], ids[is_padding] = 0, -1
    return weights.float(), ids.int()
