// How a call lays out its rank's workspace.
//
// An all-gather stages its shard there as it is: [outer * rows, k], row-major.
//
// A reduction stores its partial product, [all ranks' rows, n], in strips of 64 columns. A strip
// is contiguous, and each of its rows keeps the 128-byte swizzle of the shared memory that it came
// from, so one bulk copy stores it and no tensor map has to know the workspace's address.
//
// In an all-reduce, rank r owns the ceil(rows / ranks) rows from r times that number on. It
// overwrites their partial product with their sum, bias included, for the others to pull.
#pragma once

#include "kernels/common/dtype.h"

namespace jax_overlap {

inline constexpr int kStripColumns = 64;
// The swizzle's width. A strip fills it with partial products of 16 bits.
inline constexpr int kStripRowBytes = 128;

// The byte offset of 16-byte vector `vector` (0 to 7) of `row` in `strip`.
JO_HOST_DEVICE constexpr u64 partial_offset(int total_rows, int strip, int row, int vector) {
  return (u64(strip) * total_rows + row) * kStripRowBytes + (vector ^ (row & 7)) * kVectorBytes;
}

}  // namespace jax_overlap
