// The emulated card's barriers in shared memory, its copy engine and its tensor cores.
//
// A copy reads its source at once, spoils its target at once, and fills that later. A
// multiplication reads its operands either at once or when it is waited for.
#pragma once

#include "kernels/common/dtype.h"
#include "tests/support/hopper/machine.h"

namespace hopper {

// A shared address holds its block's place in the cluster from this bit up.
inline constexpr int kBlockShift = 24;

std::byte* shared_at(u32 address);

struct PhaseBarrier {
  std::int32_t bytes;
  std::uint16_t missing, arrivals : 15, phase : 1;

  static PhaseBarrier& at(u32 address) {
    return *reinterpret_cast<PhaseBarrier*>(shared_at(address));
  }

  void update(int arrived, int expected_bytes) {
    if (arrived > missing) fail("a barrier has more arrivals than it was set up for");
    missing -= arrived;
    bytes += expected_bytes;
    if (missing == 0 && bytes == 0) missing = arrivals, phase ^= 1;
  }
};

// What the emulated cuTensorMapEncodeTiled keeps of a stack of 16-bit matrices.
struct TensorMap {
  std::byte* base;
  u64 shape[3], strides[2];
  u32 dimensions, box_rows;
};

using Corner = std::array<int, 3>;

void load_box(u32 to, const TensorMap& map, u32 dimensions, Corner corner, u32 barrier);
void store_box(const TensorMap& map, Corner corner, u32 from);

struct Multiplication {
  jax_overlap::DType dtype;
  u64 a, b;
  bool a_down, b_down, adds;
  int columns;
};

// For a whole warp, each lane with its own sums.
void start_multiplication(const Multiplication& multiplication, float* sums);
void commit_multiplications();
void await_multiplications(std::size_t pending);

}  // namespace hopper
