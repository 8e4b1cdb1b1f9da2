import torch

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_MARGIN = 16


def activations(ops, rows, columns):
    """Random rows that are further apart than they are long, with NaN all around them."""
    view = blank(ops, rows, columns)
    view.copy_(torch.randn(rows, columns))
    return view


def blank(ops, rows, columns, dtype=None):
    padded = torch.full((rows + 1, columns + _MARGIN), torch.nan, dtype=dtype or ops.dtype, device=ops.device)
    return padded[:rows, :columns]


def widened(tensor):
    return tensor.to(torch.float32, copy=True)


def assert_matches(actual, expected, dtype=None):
    """Each row is close, and if `actual` came from `blank`, nothing was written around it."""
    error = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-6)
    assert (error < _TOLERANCES[dtype or actual.dtype]).all(), f"relative errors by row: {error}"
    if actual._base is not None:
        assert actual._base.isnan().sum() == actual._base.numel() - actual.numel()
