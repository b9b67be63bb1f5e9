"""Model-written PyTorch test subjects: plain formulas, right twins and subtly wrong kernels."""

import torch
import torch.nn.functional as F
from torch import nn


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def layer_norm_plain(x, weight, bias, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.square().mean(-1, keepdim=True) + eps) * weight + bias


def layer_norm_right(x, weight, bias, eps=1e-5):
    wide = _wide(x)
    shifted = wide - wide[..., :1].detach()
    centred = shifted - shifted.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    normed = centred * torch.rsqrt(variance + eps)
    return torch.addcmul(_wide(bias), normed, _wide(weight)).to(x.dtype)


def layer_norm_wrong(x, weight, bias, eps=1e-5):
    wide = _wide(x)
    mean = wide.mean(-1, keepdim=True)
    variance = (wide.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
    normed = (wide - mean) * torch.rsqrt(variance + eps)
    return torch.addcmul(_wide(bias), normed, _wide(weight)).to(x.dtype)


def attention_plain(query, key, value):
    scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
    return scores.softmax(-1) @ value


def attention_right(query, key, value, block=64):
    q, k, v = _wide(query) * query.shape[-1] ** -0.5, _wide(key), _wide(value)
    peak = q.new_full((*q.shape[:-1], 1), -torch.inf)
    total, out = torch.zeros_like(peak), q.new_zeros((*q.shape[:-1], v.shape[-1]))
    for k_block, v_block in zip(k.split(block, -2), v.split(block, -2), strict=True):
        scores = q @ k_block.transpose(-1, -2)
        new_peak = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        weights, rescale = (scores - new_peak).exp(), (peak - new_peak).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        out = out * rescale + weights @ v_block
        peak = new_peak
    return (out / total).to(query.dtype)


def attention_wrong(query, key, value, block=64):
    q, k, v = _wide(query) * query.shape[-1] ** -0.5, _wide(key), _wide(value)
    block = min(block, k.shape[-2])
    k, v = (F.pad(t, (0, 0, 0, -t.shape[-2] % block)) for t in (k, v))
    peak = q.new_full((*q.shape[:-1], 1), -torch.inf)
    total, out = torch.zeros_like(peak), q.new_zeros((*q.shape[:-1], v.shape[-1]))
    for k_block, v_block in zip(k.split(block, -2), v.split(block, -2), strict=True):
        scores = q @ k_block.transpose(-1, -2)
        new_peak = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        weights, rescale = (scores - new_peak).exp(), (peak - new_peak).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        out = out * rescale + weights @ v_block
        peak = new_peak
    return (out / total).to(query.dtype)


def cross_entropy_plain(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.long()[:, None]).mean()


def _token_losses(logits, labels, chunk):
    for rows, targets in zip(logits.split(chunk), labels.split(chunk), strict=True):
        yield F.cross_entropy(_wide(rows), targets.long(), reduction="none")


def cross_entropy_right(logits, labels, chunk=32):
    sums = [losses.sum() for losses in _token_losses(logits, labels, chunk)]
    return (torch.stack(sums).sum() / len(labels)).to(logits.dtype)


def cross_entropy_wrong(logits, labels, chunk=32):
    means = [losses.mean() for losses in _token_losses(logits, labels, chunk)]
    return torch.stack(means).mean().to(logits.dtype)


def rotary_plain(x, base=10000.0):
    time, half = x.shape[1], x.shape[-1] // 2
    rates = base ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half)
    angles = torch.arange(time, dtype=torch.float64, device=x.device)[:, None, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _rotate(x, positions, base):
    wide, half = _wide(x), x.shape[-1] // 2
    rates = base ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half)
    angles = torch.outer(positions.double(), rates).repeat(1, 2)[:, None]
    turned = torch.cat([-wide[..., half:], wide[..., :half]], -1)
    return (wide * angles.cos().to(wide) + turned * angles.sin().to(wide)).to(x.dtype)


def rotary_right(x, base=10000.0):
    return _rotate(x, torch.arange(x.shape[1], device=x.device), base)


def rotary_wrong(x, base=10000.0):
    return _rotate(x, torch.arange(x.shape[1], device=x.device, dtype=x.dtype), base)


def embedding_plain(table, ids):
    return table[ids.long()]


class _EmbeddingRight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.save_for_backward(ids)
        ctx.table_shape = table.shape
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx, grad):
        (ids,) = ctx.saved_tensors
        rows = _wide(grad).reshape(ids.numel(), ctx.table_shape[1])
        out = rows.new_zeros(ctx.table_shape).index_add(0, ids.flatten(), rows)
        return out.to(grad.dtype), None


class _EmbeddingWrong(_EmbeddingRight):
    @staticmethod
    def backward(ctx, grad):
        (ids,) = ctx.saved_tensors
        rows = _wide(grad).reshape(ids.numel(), ctx.table_shape[1])
        out = rows.new_zeros(ctx.table_shape)
        out[ids.flatten()] += rows
        return out.to(grad.dtype), None


def embedding_right(table, ids):
    return _EmbeddingRight.apply(table, ids.long())


def embedding_wrong(table, ids):
    return _EmbeddingWrong.apply(table, ids.long())


def swiglu_plain(gate, up):
    return gate * torch.sigmoid(gate) * up


class _SwigluRight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return (F.silu(_wide(gate)) * _wide(up)).to(gate.dtype)

    @staticmethod
    def backward(ctx, grad):
        gate, up = (_wide(t) for t in ctx.saved_tensors)
        shared = _wide(grad) * torch.sigmoid(gate)
        d_gate = shared * (1 + gate * torch.sigmoid(-gate)) * up
        return d_gate.to(grad.dtype), (shared * gate).to(grad.dtype)


class _SwigluWrong(_SwigluRight):
    @staticmethod
    def backward(ctx, grad):
        gate, up = (_wide(t) for t in ctx.saved_tensors)
        shared = _wide(grad).contiguous().mul_(torch.sigmoid(gate))
        d_gate = shared * (1 + gate * torch.sigmoid(-gate)) * up
        return d_gate.to(grad.dtype), (shared * gate).to(grad.dtype)


def swiglu_right(gate, up):
    return _SwigluRight.apply(gate, up)


def swiglu_wrong(gate, up):
    return _SwigluWrong.apply(gate, up)


def moving_average_plain(x, window=4):
    time = x.shape[-1]
    padded = F.pad(x, (window - 1, 0))
    return sum(padded[..., lag : lag + time] for lag in range(window)) / window


def moving_average_right(x, window=4):
    padded = F.pad(_wide(x), (window - 1, 0))
    return padded.unfold(-1, window, 1).mean(-1).to(x.dtype)


def moving_average_wrong(x, window=4):
    sums = F.pad(_wide(x), (window, 0)).cumsum(-1)
    return ((sums[..., window:] - sums[..., :-window]) / window).to(x.dtype)


def grouped_scores_plain(query, key):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    return (query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5).softmax(-1)


def grouped_scores_right(query, key):
    q = _wide(query).unflatten(1, (key.shape[1], -1)) * query.shape[-1] ** -0.5
    scores = q @ _wide(key).unsqueeze(2).transpose(-1, -2)
    return scores.softmax(-1).flatten(1, 2).to(query.dtype)


def grouped_scores_wrong(query, key):
    q = _wide(query).unflatten(1, (-1, key.shape[1])) * query.shape[-1] ** -0.5
    scores = q @ _wide(key).unsqueeze(1).transpose(-1, -2)
    return scores.softmax(-1).flatten(1, 2).to(query.dtype)


class _RmsNorm(nn.Module):
    def __init__(self, features, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.eps = eps


class RmsNormPlain(_RmsNorm):
    def forward(self, x):
        return x / torch.sqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


def _rms_normalise(x, eps):
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * scale, scale


class _RmsRight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return (_rms_normalise(_wide(x), eps)[0] * _wide(weight)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        normed, scale = _rms_normalise(_wide(x), ctx.eps)
        weighted = _wide(grad) * _wide(weight)
        d_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
        d_weight = (_wide(grad) * normed).sum_to_size(weight.shape)
        return d_x.to(x.dtype), d_weight.to(weight.dtype), None


class _RmsWrong(_RmsRight):
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        normed, scale = _rms_normalise(_wide(x), ctx.eps)
        weighted = _wide(grad) * _wide(weight)
        d_x = scale * (weighted - normed * (_wide(grad) * normed).mean(-1, keepdim=True))
        d_weight = (_wide(grad) * normed).sum_to_size(weight.shape)
        return d_x.to(x.dtype), d_weight.to(weight.dtype), None


class RmsNormRight(_RmsNorm):
    def forward(self, x):
        return _RmsRight.apply(x, self.weight, self.eps)


class RmsNormWrong(_RmsNorm):
    def forward(self, x):
        return _RmsWrong.apply(x, self.weight, self.eps)
