// Hands over small results with no fence and no flag of their own. A packet is an aligned word of
// 64 bits: 32 of data, and a mark that says that they are there. Packets move two at a time, in a
// cell, and each is checked, since only 64 bits are sure to arrive together.
#pragma once

#include "kernels/protocol/protocol.h"

namespace jax_overlap {

struct alignas(16) Cell {
  u64 packets[2];

  JO_HOST_DEVICE u32 word(int i) const { return u32(packets[i]); }
};

// Never zero. It recurs after 2^31 calls, by when no packet is left that has it: readers clear them.
JO_HOST_DEVICE u32 mark_of(const Call& call) { return u32(call.sequence) | u32{1} << 31; }

JO_HOST_DEVICE Cell* inbox_slot(Mailbox& mailbox, const Call& call, int distance) {
  return reinterpret_cast<Cell*>(mailbox.inbox[call.parity()] +
                                 distance * inbox_slot_bytes(call.ranks));
}

JO_HOST_DEVICE Cell* inbox_at(const Call& call, int reader) {
  return inbox_slot(*call.mailbox[reader], call, call.distance_at(reader));
}

JO_HOST_DEVICE Cell* inbox_from(const Call& call, int writer) {
  return inbox_slot(*call.own, call, call.distance_from(writer));
}

// It takes its condition, so that a warp's lanes need not branch.
JO_HOST_DEVICE void store_cell_if(bool condition, Cell* cell, u64 first, u64 second) {
#ifdef __CUDA_ARCH__
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2}; }" ::"l"(cell),
      "l"(first), "l"(second), "r"(u32(condition)));
#else
  if (!condition) return;
  across_ranks(cell->packets[0]).store(first, kRelaxed);
  across_ranks(cell->packets[1]).store(second, kRelaxed);
#endif
}

JO_HOST_DEVICE Cell load_cell(Cell* cell) {
  Cell seen;
#ifdef __CUDA_ARCH__
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(seen.packets[0]), "=l"(seen.packets[1])
               : "l"(cell));
#else
  for (int i : {0, 1}) seen.packets[i] = across_ranks(cell->packets[i]).load(kRelaxed);
#endif
  return seen;
}

JO_HOST_DEVICE void post_cell_if(bool condition, Cell* cell, u32 mark, u32 first, u32 second) {
  store_cell_if(condition, cell, u64{mark} << 32 | first, u64{mark} << 32 | second);
}

JO_HOST_DEVICE bool is_marked(const Cell& cell, u32 mark) {
  return u32(cell.packets[0] >> 32) == mark && u32(cell.packets[1] >> 32) == mark;
}

// Waits for cell `index` of each slot whose bit is set in `wanted`. Slot i is written by rank
// `first_writer` + i, modulo the group's size. All loads of a poll are in flight at once.
template <int kSlots>
JO_HOST_DEVICE bool await_cells(Call& call, Cell* const* slots, u32 wanted, int index,
                                Cell (&cells)[kSlots], int first_writer = 0) {
  const u32 mark = mark_of(call);
  int missing = 0;
  return await(call, call.timeout_ns, FaultKind::kSilent, missing, [&] {
    JO_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (wanted >> i & 1) cells[i] = load_cell(slots[i] + index);
    }
    missing = -1;
    JO_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if ((wanted >> i & 1) && !is_marked(cells[i], mark)) missing = first_writer + i;
    }
    while (missing >= call.ranks) missing -= call.ranks;
    return missing < 0;
  });
}

// The next packets for these cells come two calls later, after this kernel has ended.
JO_HOST_DEVICE void clear_cells(Cell* const* slots, u32 wanted, int index) {
  JO_UNROLL
  for (int i = 0; i < kMaxRanks; ++i) {
    if (wanted >> i & 1) store_cell_if(true, slots[i] + index, 0, 0);
  }
}

}  // namespace jax_overlap
