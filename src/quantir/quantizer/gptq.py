"""GPTQ (Frantar et al., 2022): round one column at a time, and let the others make up for its error.

With H = X^T X over the layer's calibration inputs, the error of the output is tr(D H D^T) for a change D of
the weight. Once column i is rounded, the best change to the columns not yet rounded is its error, over
U[i, i], times row i of U, the upper Cholesky factor of the inverse of H.

Columns go in order of falling input energy, so that those that matter most have the most others left to
make up for them. Scales are fixed beforehand, which keeps each group contiguous and the format plain.
"""

import torch

from quantir.frontend.huggingface.tensors import LazyTensor, read, row_chunks
from quantir.quantizer.rounding import QuantizedWeight, WeightFormat, choose_parameters

# Shares of the mean of H's diagonal to add to it, tried in turn until it factors in float32.
_DAMPINGS = (0.01, 0.1, 1.0)
# Shares of a group's range that its codes may span. Clipping an outlier makes every step finer.
_COVERAGES = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)
# Corrections to later columns are gathered over this many, and applied as one matrix product.
_PANEL = 64


def gptq(weight: LazyTensor, gram: torch.Tensor, format: WeightFormat, dtype: torch.dtype) -> QuantizedWeight:
    energy = gram.diagonal()
    chosen = [_search_parameters(rows.float(), energy, format, dtype) for rows in row_chunks(weight)]
    scale, zero_point = (torch.cat(parts) for parts in zip(*chosen, strict=True))

    order = torch.argsort(energy, descending=True, stable=True)
    factor = _inverse_factor(gram, order)
    group_of = (order // (format.group_size or len(order))).tolist()
    # Transposed, so that a column is contiguous.
    columns = read(weight).T[order].float().contiguous()
    scales, zero_points = scale.T.contiguous(), zero_point.T.contiguous()
    codes = torch.empty(columns.shape, dtype=torch.int8)

    for start in range(0, len(columns), _PANEL):
        stop = min(start + _PANEL, len(columns))
        for i in range(start, stop):
            step, zero = scales[group_of[i]], zero_points[group_of[i]]
            codes[i] = code = format.round(columns[i], step, zero)
            # The error takes the finished column's place.
            error = columns[i].sub_((code - zero) * step).div_(factor[i, i])
            columns[i + 1 : stop].addr_(factor[i, i + 1 : stop], error, alpha=-1)
        columns[stop:].addmm_(factor[start:stop, stop:].T, columns[start:stop], alpha=-1)

    codes = codes[torch.argsort(order)].T.contiguous()
    return QuantizedWeight(codes, scale.to(dtype), None if format.symmetric else zero_point.to(torch.int8))


def _search_parameters(
    rows: torch.Tensor, energy: torch.Tensor, format: WeightFormat, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each group, the coverage with the least rounding error, weighted by its inputs' energy."""
    groups, importance = format.groups(rows.contiguous()), format.groups(energy[None])
    candidates = []
    for coverage in _COVERAGES:
        scale, zero_point = choose_parameters(groups, format, dtype, coverage)
        difference = (format.round(groups, scale, zero_point) - zero_point) * scale - groups
        candidates.append((scale, zero_point, (difference.square() * importance).sum(-1, keepdim=True)))
    scales, zero_points, errors = (torch.cat(parts, -1) for parts in zip(*candidates, strict=True))
    best = errors.argmin(-1, keepdim=True)
    return scales.gather(-1, best).squeeze(-1), zero_points.gather(-1, best).squeeze(-1)


def _inverse_factor(gram: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """U, upper triangular, with U^T U the inverse of the damped H in the given order, up to a factor.

    If H with its order reversed is L L^T, then U is the inverse of L with its order reversed. That takes
    one factorization where inverting H first takes two.
    """
    backwards = order.flip(0)
    mean = float(gram.diagonal().mean()) or 1.0
    for damping in _DAMPINGS:
        lower = gram[backwards[:, None], backwards].div_(mean)
        lower.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(lower)
        if not failed:
            break
    else:
        raise AssertionError("a Gram matrix plus its mean diagonal is positive definite")
    lower = torch.linalg.solve_triangular(lower, torch.eye(len(order)), upper=False)
    return lower.flip(0, 1).contiguous()
