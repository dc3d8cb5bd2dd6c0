"""Round a weight so that its layer's output changes least: GPTQ (see `gptq`), with the scales in the loop.

GPTQ moves each weight before it rounds it, so a scale that was chosen beforehand no longer suits its group.
Here a group's turn comes when its weights have taken the errors of all earlier groups. It is then rounded
with each of a range of scales, errors passed on and all, and each row keeps the one that cost least.

Convolutions with groups, and Gram matrices that are kept in blocks, are many small problems solved at once.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from quantir.quantizer.rounding import QuantizedWeight, WeightFormat, choose_parameters

# Shares of a group's range that its codes may span. A negative one gives the spare code, -8, the other sign.
_SYMMETRIC = torch.cat([torch.linspace(0.82, 1.08, 18), -torch.linspace(0.95, 1.15, 6)])
_ASYMMETRIC = torch.linspace(0.82, 1.05, 24)
_PANEL = 32


@dataclass(frozen=True)
class Curvature:
    """How a layer's squared error grows with changes to its weights, for each problem on the first axis.

    With the inputs in `order`, the inverse of the damped Gram matrix is U^T diag(1 / `importance`) U, where
    U is `spread`, a triangular matrix with ones on its diagonal.
    """

    order: torch.Tensor
    spread: torch.Tensor
    importance: torch.Tensor

    @staticmethod
    def of(gram: torch.Tensor, group_size: int | None, doubt: float) -> "Curvature":
        """The most energetic inputs go first, but those that share a scale stay together.

        The matrix is damped by `doubt` times each input's energy, which weakens its correlations.
        """
        energy = gram.diagonal(dim1=1, dim2=2).clamp(min=0)
        grouped = energy.unflatten(1, (-1, group_size or 1))
        groups = grouped.sum(-1).argsort(dim=1, descending=True, stable=True)[..., None]
        within = grouped.argsort(dim=2, descending=True, stable=True).take_along_dim(groups, 1)
        order = (groups * grouped.shape[2] + within).flatten(1)

        # If the matrix with its order reversed is L L^T, then U is the inverse of L with its order reversed.
        backwards, problems = order.flip(1), torch.arange(len(gram))[:, None, None]
        for damping in (doubt, 10 * doubt):
            lower = gram[problems, backwards[:, :, None], backwards[:, None, :]]
            lower.diagonal(dim1=1, dim2=2).add_(_ridge(energy).gather(1, backwards), alpha=damping)
            lower, failed = torch.linalg.cholesky_ex(lower)
            if not failed.any():
                break
        else:  # The variance was lost beside the mean.
            lower = _ridge(energy).gather(1, backwards).sqrt().diag_embed()
        pivots = lower.diagonal(dim1=1, dim2=2).clone()
        identity = torch.eye(order.shape[1])
        lower = torch.linalg.solve_triangular(lower.div_(pivots[:, None]), identity, upper=False)
        return Curvature(order, lower.flip(1, 2).contiguous(), pivots.square().flip(1))

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` times the inverse of the damped Gram matrix, if there is just one."""
        (order,), (spread,), (importance,) = self.order, self.spread, self.importance
        return ((rows[:, order] @ spread.T / importance) @ spread)[:, order.argsort()]


def _ridge(energy: torch.Tensor) -> torch.Tensor:
    """Halfway between an input's own energy and the mean, in which the few massive inputs are capped.

    The mean is for inputs that happened to be silent. Their weights would seem free to take any error.
    """
    cap = energy.quantile(0.99, 1, keepdim=True, interpolation="lower")
    typical = energy.minimum(cap).mean(1, keepdim=True) + energy.amax(1, keepdim=True) * 1e-6
    return (energy + torch.where(typical > 1e-30, typical, 1.0)) / 2


def round_compensating(
    weight: torch.Tensor, curvature: Curvature, format: WeightFormat, dtype: torch.dtype
) -> QuantizedWeight:
    """`weight` is [group, output, input]. The result has the rows of all groups, one after another."""
    groups, outputs, inputs = weight.shape
    blocks, size = len(curvature.order) // groups, curvature.order.shape[1]
    # As [problem, input, output], so that one input's weights are contiguous.
    columns = F.pad(weight, (0, blocks * size - inputs)).mT.reshape(-1, size, outputs)
    columns = columns.take_along_dim(curvature.order[..., None], 1).contiguous()
    codes = torch.empty(columns.shape)

    panel, chosen = format.group_size or _PANEL, []
    scale, zero_point = choose_parameters(weight, format, dtype)
    candidates = scale.mT.repeat_interleave(blocks, 0), torch.zeros(len(columns), 1, outputs)
    for start in range(0, size, panel):
        here, later = slice(start, start + panel), slice(start + panel, None)
        if format.group_size:
            candidates = _candidates(columns[0, here], format, dtype)
        tried, errors = _round_panel(columns[:, here], curvature.spread[:, here, here], format, *candidates)
        costs = torch.einsum("pi,piko->pko", curvature.importance[:, here], errors.square())
        best = costs.argmin(1, keepdim=True)
        codes[:, here], error = (each.take_along_dim(best[:, None], 2)[:, :, 0] for each in (tried, errors))
        columns[:, later].baddbmm_(curvature.spread[:, here, later].mT, error, alpha=-1)
        chosen.append([each.take_along_dim(best, 1)[0, 0] for each in candidates])

    if format.group_size:
        place = curvature.order[0, ::panel].argsort()
        scale, zero_point = (torch.stack(each, 1)[:, place] for each in zip(*chosen, strict=True))
    codes = codes.take_along_dim(curvature.order.argsort()[..., None], 1).view(groups, -1, outputs)
    return QuantizedWeight(
        codes[:, :inputs].mT.flatten(0, 1).to(format.code_dtype).contiguous(),
        scale.reshape(groups * outputs, -1).to(dtype),
        None if format.symmetric else zero_point.to(torch.int8),
    )


def _candidates(
    group: torch.Tensor, format: WeightFormat, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and zero points for a group of [input, output], as [1, candidate, output].

    Scales of float32 get no more digits than bfloat16 has, which a search can spare and GGUF can hold.
    """
    coverages = (_SYMMETRIC if format.symmetric else _ASYMMETRIC)[None]
    dtype = torch.bfloat16 if dtype == torch.float32 else dtype
    scale, zero_point = choose_parameters(group.T, format, dtype, coverages.abs())
    return (scale * coverages.sign()).T[None].contiguous(), zero_point.T[None].contiguous()


def _round_panel(
    columns: torch.Tensor,
    spread: torch.Tensor,
    format: WeightFormat,
    scale: torch.Tensor,
    zero_point: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the errors of each candidate, as [problem, input, candidate, output]."""
    codes, errors = torch.empty(2, *columns.shape[:2], *scale.shape[1:])
    taken, earlier = spread.mT.contiguous(), errors.flatten(2)
    for i in range(columns.shape[1]):
        x = columns[:, i, None] - (taken[:, i, None, :i] @ earlier[:, :i]).view(scale.shape)
        codes[:, i] = code = format.round(x, scale, zero_point)
        torch.addcmul(x, code.sub_(zero_point), scale, value=-1, out=errors[:, i])
    return codes, errors
