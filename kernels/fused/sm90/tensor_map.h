// Describes an array to TMA.
#pragma once

#include "kernels/common/portable.h"

namespace jax_overlap::sm90 {

// The maps count elements of 16 bits. FP8 operands are contiguous along K, so two of their elements
// pass for one.
inline constexpr int kOperandBytes = 2;

// The driver's CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Whether the driver is new enough.
bool can_encode();

// A row-major array, read or written in boxes of `box_rows` by 128 bytes. What a box covers past an
// edge reads as zero and is not written. With `matrices` it is a stack of that many, and a box has
// a third coordinate.
bool encode(TensorMap& map, const void* base, u64 rows, u64 columns, u32 box_rows,
            u64 matrices = 0);

// The same array as a stack of windows that overlap: matrix i is the `box_rows` rows before row i.
// So a box that starts r rows from the end of matrix i writes the r rows before row i, and no more.
bool encode_windows(TensorMap& map, const void* base, u64 rows, u64 columns, u32 box_rows);

}  // namespace jax_overlap::sm90
