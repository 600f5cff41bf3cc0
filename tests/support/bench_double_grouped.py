"""The grouped kernels for `bench_double`, on the layout of kernels/fused/grouped/plan.h."""

import types

import numpy as np


def needs(p):
    words = -(-p.n // 512) * p.ranks * -(-p.tokens // 32)
    sizes = {"dispatch": 2 * p.tokens * p.k, "combine": 2 * p.ranks * p.tokens * p.n + 4 * words}
    return types.SimpleNamespace(
        workspace_bytes=sizes.get(p.kind, 0), scratch_bytes=0, pushes=False, lines=False
    )


def call(p, workspace, peers, operands, counted):
    x, w, rows, sizes, *gates = operands
    experts = np.repeat(np.arange(p.experts), sizes)
    workspace, peers, pulled = workspace.view(x.dtype), peers.view(x.dtype), 0

    def multiply(x):
        weights = (w.swapaxes(1, 2) if p.transposed else w).astype(np.float32)
        return np.einsum("rk,rkn->rn", x.astype(np.float32), weights[experts]).astype(w.dtype)

    if p.kind == "dispatch":
        workspace[: x.size] = x.ravel()
        gathered = np.concatenate([x, peers[:, : x.size].reshape(-1, p.k)])
        outputs, pulled = (
            [multiply(gathered[rows]), gathered],
            len(set(rows[rows >= p.tokens])) * p.k,
        )
    elif p.kind == "combine":
        sums = np.zeros((p.ranks * p.tokens, p.n), np.float32)
        np.add.at(sums, rows, gates[0][:, None] * multiply(x).astype(np.float32))
        workspace[: sums.size].reshape(sums.shape)[rows] = sums[rows]
        total = sums[: p.tokens].astype(x.dtype).astype(np.float32)
        token, column = np.indices(total.shape)
        for peer in peers:
            words = peer[sums.size :].view(np.uint32).reshape(-(-p.n // 512), p.ranks, -1)
            there = words[column // 512, 0, token // 32] >> token % 32 & 1
            total += there * peer[: total.size].reshape(total.shape).astype(np.float32)
            pulled += there.sum()
        outputs = [total.astype(x.dtype)]
    else:
        left, right = (x[rows], w) if p.kind == "tokens_by_rows" else (x, w[rows])
        dw = np.zeros((p.experts, p.k, p.n), np.float32)
        np.add.at(
            dw, experts, left.astype(np.float32)[:, :, None] * right.astype(np.float32)[:, None]
        )
        outputs = [dw.astype(x.dtype)]
    return outputs + [np.uint32([[2 * pulled] + [0] * 9])] * counted
