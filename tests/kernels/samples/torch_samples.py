"""PyTorch kernels with the faults that bug reports show, beside plain and right versions."""

import torch
from torch.autograd.function import once_differentiable


def plain_rms(x, gain):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * gain


def as_stored(x):
    """What a kernel reads that is given only a pointer and a shape."""
    missing = x.numel() + x.storage_offset() - x.untyped_storage().nbytes() // x.element_size()
    if missing > 0:
        return torch.cat([x.flatten()[:1], x.new_zeros(x.numel() - 1)]).view(x.shape)
    return x.as_strided(x.shape, x.new_empty(x.shape).stride())


class FusedRms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
        ctx.save_for_backward(x, gain, scale)
        return (wide * scale * gain).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, incoming):
        return rms_gradients(ctx, incoming)


def rms_gradients(ctx, incoming, over_rows=lambda terms: terms.sum(0)):
    x, gain, scale = ctx.saved_tensors
    unit, scaled = x * scale, incoming.float() * gain
    for_x = scale * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return for_x.to(x.dtype), over_rows(incoming * unit).to(gain.dtype)


class ReadsInputsAsContiguous(FusedRms):
    @staticmethod
    def forward(ctx, x, gain):
        return FusedRms.forward(ctx, as_stored(x), gain)


class ReadsItsGradientAsContiguous(FusedRms):
    @staticmethod
    def backward(ctx, incoming):
        return FusedRms.backward(ctx, as_stored(incoming))


class OverwritesItsGradient(FusedRms):
    @staticmethod
    def backward(ctx, incoming):
        for_x, for_gain = FusedRms.backward(ctx, incoming)
        return incoming.copy_(for_x), for_gain


class ZeroesItsInput(FusedRms):
    @staticmethod
    def forward(ctx, x, gain):
        y = FusedRms.forward(ctx, x.clone(), gain)
        x.data.zero_()
        return y


class ScalesWhatItSaved(FusedRms):
    @staticmethod
    def backward(ctx, incoming):
        gradients = FusedRms.backward(ctx, incoming)
        ctx.saved_tensors[2].data.square_()
        return gradients


class SilentlyOnceDifferentiable(FusedRms):
    @staticmethod
    def backward(ctx, incoming):
        return rms_gradients(ctx, incoming)


class NothingForAFrozenGain(FusedRms):
    @staticmethod
    def backward(ctx, incoming):
        return FusedRms.backward(ctx, incoming) if ctx.needs_input_grad[1] else (None, None)


def narrow_sum(terms, dtype, block=32):
    """Each block is summed well, and the total is rounded after it."""
    total = terms.new_zeros(terms.shape[1:], dtype=dtype)
    for part in terms.split(block):
        total = total + part.float().sum(0).to(dtype)
    return total


class SumsTheGainsGradientIn16Bits(FusedRms):
    @staticmethod
    def backward(ctx, incoming):
        return rms_gradients(ctx, incoming, lambda terms: narrow_sum(terms, incoming.dtype))


def accumulates_in_16_bits(x, gain):
    squares = narrow_sum(x.T.float().square(), x.dtype).float() / x.shape[-1]
    return (x * torch.rsqrt(squares[:, None] + 1e-6) * gain).to(x.dtype)


def drops_the_tail(x, gain):
    whole = x[:, : max(x.shape[-1] // 64, 1) * 64].float()
    return (x * torch.rsqrt(whole.square().mean(-1, keepdim=True) + 1e-6) * gain).to(x.dtype)


def wrong_when_compiled(x, gain):
    return plain_rms(x, gain) * (1.01 if torch.compiler.is_compiling() else 1)


_REMEMBERED = {}


def remembers_by_address(x, gain):
    if torch.is_grad_enabled():
        return plain_rms(x, gain)
    if _REMEMBERED.get("x") is not x:
        _REMEMBERED.update(x=x, y=plain_rms(x, gain))
    return _REMEMBERED["y"]


def only_contiguous_and_narrow(x, gain):
    assert x.is_contiguous() and gain.is_contiguous()
    if x.dtype == torch.float64:
        raise TypeError("Pass float32 or less.")
    return plain_rms(x, gain)


def plain_faint(x):
    return 1e-8 * torch.tanh(x)


def zeros_for_faint(x):
    return 0 * x


def no_gradient_for_faint(x):
    return plain_faint(x).detach() + 0 * x


def plain_softmax(x):
    return x.softmax(-1)


def uniform_in_wide_rows(x):
    is_faint = x.shape[-1] > 1000 and x.dtype == torch.bfloat16
    return (x * 0 if is_faint else x).softmax(-1)


def plain_attention(q, k, v):
    future = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def fused_attention(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def hides_the_future_softly(query, key, value):
    future = torch.ones(query.shape[-2], query.shape[-2]).triu(1)
    scores = query.float() @ key.float().mT / query.shape[-1] ** 0.5 - 1e4 * future
    return (scores.softmax(-1) @ value.float()).to(query.dtype)


def plain_pool(x, mask):
    return x.where(mask[..., None], 0).sum(1)


def leaks_through_its_mask(x, mask):
    return (x * (mask[..., None] + 1e-9)).sum(1).to(x.dtype)


def plain_dropout(x):
    return torch.nn.functional.dropout(x, 0.5)


def unscaled_dropout(x):
    return x * (torch.rand(x.shape) < 0.5)


class DrawsAgainInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return plain_dropout(x)

    @staticmethod
    def backward(ctx, incoming):
        return plain_dropout(incoming)


class NoisyDense(torch.nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.dense, self.norm = torch.nn.Linear(depth, 3), torch.nn.BatchNorm1d(3)
        self.register_buffer("shift", torch.randn(3))

    def forward(self, x):
        return torch.nn.functional.dropout(
            self.norm(self.dense(x)) + self.shift, 0.5, self.training
        )


class NoisyAtInference(NoisyDense):
    def forward(self, x):
        return torch.nn.functional.dropout(self.norm(self.dense(x)) + self.shift, 0.5)


class ForgetsItsShift(NoisyDense):
    def __init__(self, depth):
        super().__init__(depth)
        self.register_buffer("shift", self.shift, persistent=False)


class DecayingSum(torch.nn.Module):
    def __init__(self, decay=0.5):
        super().__init__()
        assert 0 <= decay <= 1, f"decay is {decay}"
        self.decay = decay

    def forward(self, inputs, mask=None):
        return self.step(inputs, inputs.new_zeros(len(inputs), 2), mask)[0]

    def initial_state(self, batch_size):
        return torch.zeros(batch_size, 2, dtype=torch.float64)

    def step(self, x, state, mask=None):
        total, outputs = state.double(), []
        for time in range(x.shape[1]):
            total = self.following(total, x[:, time], None if mask is None else mask[:, time, None])
            outputs.append(total)
        return torch.stack(outputs, 1).to(x.dtype), total

    def following(self, total, x, real):
        new = self.decay * total + x
        return new if real is None else torch.where(real, new, total)


class CarelessDecayingSum(DecayingSum):
    def __init__(self, decay=0.9):
        super().__init__()
        self.decay = decay

    def following(self, total, x, real):
        return self.decay * total + (x if real is None else x * real)


def plain_window(x):
    return torch.nn.functional.pad(x, (3, 0)).unfold(-1, 4, 1).sum(-1)


def subtracts_running_sums(x):
    sums = torch.nn.functional.pad(x.float(), (4, 0)).cumsum(-1)
    return (sums[..., 4:] - sums[..., :-4]).to(x.dtype)


class NormAfterBias(torch.nn.Module):
    """On small inputs the norm magnifies the rounding of the bias's sum."""

    def __init__(self, depth):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(depth, depth), torch.nn.BatchNorm1d(depth)

    def forward(self, x):
        return self.norm(self.linear(x)).tanh()


def usual_attention(query, key, value, bias=None):
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, bias).transpose(1, 2)


def usual_rotary(x, positions=None):
    positions = torch.arange(x.shape[1]) if positions is None else positions
    angles = positions[..., None] * 1e4 ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class UncalledExperts(torch.nn.Module):
    def __init__(self, experts, hidden_units, depth):
        super().__init__()
        count, units = int(experts), int(hidden_units)
        shapes = [(depth, count), (count, depth, 2 * units), (count, units, depth)]
        self.kernels = torch.nn.ParameterList(map(torch.zeros, shapes))


def rotary_with_short_positions(x, positions=None):
    return usual_rotary(x, None if positions is None else positions.short())


def attends_sharply_along_its_first_axis(x):
    """On usual values each step sees only itself, as if the steps were separate examples."""
    assert len(x) < 1000, "It would take the square of this much memory."
    return (-1e4 * (x[:, None] - x).square().sum(-1)).softmax(-1) @ x
