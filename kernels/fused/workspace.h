// How a call lays out its rank's workspace, or its slots in the inboxes.
//
// An all-gather stages its shard in the workspace as it is, row-major, and then its scales.
//
// A reduction stores its partial product, [all ranks' rows, n], in panels that are 128 bytes wide:
// a strip of 64 columns is one panel, or two in float32. A panel is contiguous, and each of its
// rows keeps the swizzle of the shared memory that it came from, so one bulk copy stores it and no
// tensor map has to know the workspace's address. Where the ranks split the columns, each rank's
// are padded to whole strips, and strip j is strip j / ranks of rank j % ranks.
//
// In an all-reduce, rank r owns the ceil(rows / ranks) rows from r times that number on. It
// overwrites their partial product with their sum, bias included, for the others to pull.
//
// A small all-reduce pushes packets instead. A slot holds an array of cells for each range of K,
// and one more for the sums of a second hop. Each is [column group, the reader's row,
// kCellsAcross], which is the order in which the tensor cores leave the sums in registers.
#pragma once

#include "kernels/common/dtype.h"

namespace jax_overlap {

inline constexpr int kStripColumns = 64;
inline constexpr int kPanelRowBytes = 128;  // The swizzle's width.

JO_HOST_DEVICE constexpr u64 panel_row_offset(int total_rows, int panel, int row) {
  return (u64(panel) * total_rows + row) * kPanelRowBytes;
}

// Where 16-byte vector `vector` (0 to 7) lies in `row`.
JO_HOST_DEVICE constexpr int swizzled(int row, int vector) {
  return (vector ^ (row & 7)) * kVectorBytes;
}

JO_HOST_DEVICE constexpr u64 partial_offset(int total_rows, int panel, int row, int vector) {
  return panel_row_offset(total_rows, panel, row) + swizzled(row, vector);
}

// A column group is 32 bytes of a row: kCellsAcross cells of two words each.
inline constexpr int kGroupBytes = 32;
inline constexpr int kCellsAcross = 4;

// Where word 0 or 1 of a group's cell lies in the group's bytes.
JO_HOST_DEVICE constexpr int word_offset(bool float32, int cell, int word) {
  return float32 ? 8 * cell + 4 * word : 4 * cell + 16 * word;
}

}  // namespace jax_overlap
