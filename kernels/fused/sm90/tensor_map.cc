#include "kernels/fused/sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include "kernels/fused/workspace.h"
#include "kernels/launch/device_code.h"

namespace jax_overlap::sm90 {
namespace {

PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static void* const found = find_in_driver("cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(found);
}

// TMA only moves bits, so one type serves all.
bool encode_stack(TensorMap& map, u64 base, u64 rows, u64 columns, u32 box_rows, u64 matrices,
                  u64 rows_apart) {
  const cuuint64_t shape[] = {columns, rows, matrices};
  const cuuint64_t strides[] = {columns * kOperandBytes, rows_apart * columns * kOperandBytes};
  const cuuint32_t box[] = {kStripColumns, box_rows, 1}, steps[] = {1, 1, 1};
  return encoder()(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16,
                   matrices != 0 ? 3 : 2, reinterpret_cast<void*>(base), shape, strides, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

bool can_encode() { return encoder() != nullptr; }

bool encode(TensorMap& map, const void* base, u64 rows, u64 columns, u32 box_rows, u64 matrices) {
  return encode_stack(map, u64(base), rows, columns, box_rows, matrices, rows);
}

bool encode_windows(TensorMap& map, const void* base, u64 rows, u64 columns, u32 box_rows) {
  const u64 before = u64(base) - box_rows * columns * kOperandBytes;
  return encode_stack(map, before, box_rows, columns, box_rows, rows + 1, 1);
}

}  // namespace jax_overlap::sm90
