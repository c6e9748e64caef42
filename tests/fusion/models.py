"""Modules as model authors write them: a linear layer and a few further steps, in varied spellings."""

import math

import torch
from torch import nn
from torch.nn import functional as F

MODULES = {}
WIDTH, HIDDEN = 96, 384


def model(*shapes, kernels, rows=(77,)):
    """`shapes` are of the arguments after x. `kernels` is how many its forward pass launches on Hopper."""

    def register(kind):
        def make():
            torch.manual_seed(0)
            module = kind().eval()
            for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
                if tensor.ndim == 1 and tensor.is_floating_point():
                    tensor.data.uniform_(0.5, 1.5) if "bias" not in name else tensor.data.normal_(0, 0.5)
            others = [torch.randint(HIDDEN, rows) if shape == "labels" else torch.randn(shape) for shape in shapes]
            return module, [torch.randn(*rows, WIDTH), *others]

        MODULES[kind.__name__] = make, kernels
        return kind

    return register


class Base(nn.Module):
    def __init__(self, width=HIDDEN, bias=True):
        super().__init__()
        self.fc = nn.Linear(WIDTH, width, bias=bias)


@model(kernels=1)
class ScaledLeakyRelu(Base):
    def __init__(self):
        super().__init__()
        self.multiplier, self.act = 2.0, nn.LeakyReLU(0.1, inplace=True)

    def forward(self, x):
        x = self.fc(x)
        x *= self.multiplier
        return self.act(x)


@model(kernels=1)
class DoubleMish(Base):
    def forward(self, x):
        return F.mish(torch.nn.functional.mish(self.fc(x)))


@model(kernels=1)
class SwishClampTanh(Base):
    def forward(self, x):
        x = self.fc(x)
        x = x * torch.sigmoid(x) / 2.0
        return torch.clamp(x, min=-1.0, max=1.0).tanh().clamp(-0.5, 0.5)


@model(kernels=1)
class MinThenSubtract(Base):
    def __init__(self):
        super().__init__(100)
        self.limit = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return torch.min(self.fc(x), self.limit) - self.limit


@model(kernels=1)
class BatchNormGelu(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 33), nn.BatchNorm1d(33), nn.GELU(), nn.Dropout(0.2), nn.ReLU(inplace=True))


@model(kernels=6)
class BatchStatistics(Base):
    def __init__(self):
        super().__init__(bias=False)
        self.norm = nn.BatchNorm1d(HIDDEN, track_running_stats=False)

    def forward(self, x):
        return self.norm(self.fc(x)).tanh()


@model(kernels=1)
class GroupNormHardtanh(Base):
    def __init__(self):
        super().__init__()
        self.norm, self.hardtanh = nn.GroupNorm(6, HIDDEN), nn.Hardtanh(-2, 2)

    def forward(self, x):
        return self.hardtanh(self.norm(self.fc(x)))


@model(kernels=4)
class SmallGroupsThenMin(Base):
    def __init__(self):
        super().__init__()
        self.norm, self.shift = nn.GroupNorm(32, HIDDEN), nn.Parameter(torch.randn(1, 5, 1, 1))

    def forward(self, x):
        return torch.min(self.norm(self.fc(x)), dim=1, keepdim=True)[0].squeeze(1) + self.shift


@model(kernels=2)
class DropoutSoftmax(Base):
    def forward(self, x):
        return torch.softmax(F.dropout(self.fc(x), 0.3, self.training), dim=1)


@model(kernels=2)
class SigmoidLogSumExp(Base):
    def forward(self, x):
        return F.gelu(F.leaky_relu(torch.logsumexp(self.fc(x).sigmoid(), dim=1, keepdim=True), 0.01))


@model(kernels=2)
class MaxPoolSum(Base):
    def __init__(self):
        super().__init__()
        self.pool = nn.MaxPool1d(2)

    def forward(self, x):
        return self.pool(self.fc(x).unsqueeze(1)).squeeze(1).sum(dim=1) * 0.5


@model(kernels=2)
class AvgPoolGeluMax(Base):
    def forward(self, x):
        x = F.avg_pool1d(self.fc(x)[:, None], kernel_size=4)[:, 0]
        return (F.gelu(x) * 2).max(dim=1).values


@model(kernels=2)
class MeanBackIntoInput(Base):
    def forward(self, x):
        original = x.clone().detach()
        x = torch.mean(self.fc(x) - 0.25, dim=1, keepdim=True)
        return F.gelu(torch.logsumexp(x, dim=1, keepdim=True)) + original


@model((77, HIDDEN), kernels=2)
class InstanceNormResidual(Base):
    def forward(self, x, y):
        x = F.instance_norm(self.fc(x).unsqueeze(1).unsqueeze(1)).squeeze(1).squeeze(1)
        return (x + y) * y


@model((3, 50, HIDDEN), rows=(3, 50), kernels=2)
class BertOutput(Base):
    def __init__(self):
        super().__init__()
        self.LayerNorm, self.dropout = nn.LayerNorm(HIDDEN, eps=1e-12), nn.Dropout(0.1)

    def forward(self, hidden_states, input_tensor):
        hidden_states = self.dropout(self.fc(hidden_states))
        return self.LayerNorm(hidden_states + input_tensor)


@model(rows=(3, 50), kernels=2)
class NewGeluMlp(Base):
    def __init__(self):
        super().__init__()
        self.proj = nn.Parameter(torch.randn(HIDDEN, WIDTH) / 20)

    def forward(self, x):
        h = self.fc(x)
        h = 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + 0.044715 * torch.pow(h, 3.0))))
        return torch.addmm(x.view(-1, WIDTH), h.view(-1, h.size(-1)), self.proj).view(x.shape)


@model(rows=(3, 50), kernels=3)
class LlamaMlp(Base):
    def __init__(self):
        super().__init__(bias=False)
        self.up, self.down, self.act = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.fc(x)) * self.up(x))


@model(kernels=1)
class PackedGate(Base):
    def forward(self, x):
        gate, up = self.fc(x).chunk(2, dim=-1)
        return up * F.silu(gate)


@model(kernels=1)
class ClampedInterleavedGate(Base):
    def forward(self, x):
        both = self.fc(x)
        gate, up = both[..., ::2].clamp(min=None, max=7.0), both[..., 1::2].clamp(min=-7.0, max=7.0)
        return (up + 1) * gate * torch.sigmoid(gate * 1.702)


@model((50, 128), (50, 128), rows=(3, 50), kernels=1)
class QueryNormRope(Base):
    def __init__(self):
        super().__init__(bias=False)
        self.weight = nn.Parameter(torch.ones(128))

    def forward(self, x, cos, sin):
        q = self.fc(x).view(*x.shape[:-1], -1, 128)
        wide = q.to(torch.promote_types(q.dtype, torch.float32))
        q = self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(q.dtype)
        first, second = q[..., :64], q[..., 64:]
        return q * cos.unsqueeze(1) + torch.cat((-second, first), dim=-1) * sin.unsqueeze(1)


@model((77, 32), kernels=1)
class InterleavedRope(Base):
    def forward(self, x, angle):
        even, odd = self.fc(x).reshape(len(x), -1, 32, 2).unbind(-1)
        cos, sin = angle.cos()[:, None], angle.sin()[:, None]
        return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(1)


@model("labels", kernels=4)
class CappedCrossEntropy(Base):
    def forward(self, x, labels):
        logits = 30 * torch.tanh(self.fc(x) / 30)
        return F.cross_entropy(logits, labels.masked_fill(labels < 40, -100))


@model("labels", kernels=3)
class LossWithPenalty(Base):
    def forward(self, x, labels):
        logits = self.fc(x)
        z = logits.logsumexp(-1)
        return (z - logits[torch.arange(len(x), device=x.device), labels] + 1e-2 * z**2).mean()


@model((77, HIDDEN), kernels=3)
class SquaredError(Base):
    def forward(self, x, target):
        return F.mse_loss(self.fc(x).relu().square(), target)


@model((3, HIDDEN), (3, HIDDEN), rows=(3, 50), kernels=2)
class AdaptiveNorm(Base):
    def forward(self, x, shift, scale):
        return F.layer_norm(self.fc(x), (HIDDEN,)) * (1 + scale[:, None]) + shift[:, None, :]


@model(kernels=3)
class Lora(Base):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(8, WIDTH) / 10), nn.Parameter(torch.randn(HIDDEN, 8))

    def forward(self, x):
        result = self.fc(x)
        result += (x @ self.a.T @ self.b.t()) * 0.25
        return result


@model(kernels=1)
class Highway(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.act = nn.Linear(WIDTH, WIDTH), nn.PReLU(WIDTH)

    def forward(self, x):
        t = self.gate(x).sigmoid_()
        return {"out": t * self.act(x) + (1 - t) * x, "is_open": t > 0.5}


@model(kernels=2)
class CosineHead(Base):
    def forward(self, x):
        z = F.normalize(self.fc(x), p=2, dim=-1)
        return z.mul(10).log_softmax(-1), z.argmax(-1)


@model(kernels=3)
class WritesThroughViews(Base):
    def forward(self, x):
        y = self.fc(x)
        y[:, :40] *= 2
        y[:, -1] = 0
        y[y < -1] = -1
        return y.sub_(y.mean(1, keepdim=True))


@model((3, 40, HIDDEN), rows=(3, 50), kernels=4)
class AttentionPooling(Base):
    def forward(self, x, memory):
        scores = torch.einsum("bqd,bkd->bqk", self.fc(x), memory) / math.sqrt(HIDDEN)
        causal = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).tril()
        return torch.bmm(scores.masked_fill(~causal, float("-inf")).softmax(-1), memory)


@model(kernels=2)
class ValueHead(Base):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(HIDDEN, 1)

    def forward(self, x):
        return F.softplus(self.head(F.elu(self.fc(x), inplace=True))).squeeze(-1)


class _RoundedThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        return torch.round(x / step) * step

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum() / 100


@model(kernels=1)
class StraightThrough(Base):
    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.tensor(2.0**-14))

    def forward(self, x):
        return F.hardsigmoid(_RoundedThrough.apply(self.fc(x), self.step))
