// Hands over small results with no fence and no flag of their own. A packet is an aligned word of
// 64 bits: 32 of data, and a mark that says that they are there. Packets move two at a time, in a
// cell, and each is checked, since only 64 bits are sure to arrive together.
#pragma once

#include "kernels/protocol/protocol.h"

namespace jax_overlap {

struct alignas(16) Cell {
  u64 packets[2];

  JO_HOST_DEVICE u32 word(int i) const { return u32(packets[i]); }
  JO_HOST_DEVICE u32 mark(int i) const { return u32(packets[i] >> 32); }
};

// Never zero. It recurs after 2^31 calls, by when no packet is left that has it: readers clear
// them.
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
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2}; }" ::
          "l"(cell),
      "l"(first), "l"(second), "r"(u32(condition)));
#else
  if (!condition) return;
  across_ranks(cell->packets[0]).store(first, kRelaxed);
  across_ranks(cell->packets[1]).store(second, kRelaxed);
#endif
}

JO_HOST_DEVICE void load_cell_if(bool condition, Cell* cell, Cell& seen) {
#ifdef __CUDA_ARCH__
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
      : "+l"(seen.packets[0]), "+l"(seen.packets[1])
      : "l"(cell), "r"(u32(condition)));
#else
  if (!condition) return;
  for (int i : {0, 1}) seen.packets[i] = across_ranks(cell->packets[i]).load(kRelaxed);
#endif
}

JO_HOST_DEVICE void store_word_if(bool condition, u32* word, u32 value) {
#ifdef __CUDA_ARCH__
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.sys.global.u32 [%0], %1; }" ::"l"(word),
      "r"(value), "r"(u32(condition)));
#else
  if (condition) across_ranks(*word).store(value, kRelaxed);
#endif
}

JO_HOST_DEVICE void load_word_if(bool condition, u32* word, u32& seen) {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.sys.global.u32 %0, [%1]; }"
               : "+r"(seen)
               : "l"(word), "r"(u32(condition)));
#else
  if (condition) seen = across_ranks(*word).load(kRelaxed);
#endif
}

JO_HOST_DEVICE void post_cell_if(bool condition, Cell* cell, u32 mark, u32 first, u32 second) {
  store_cell_if(condition, cell, u64{mark} << 32 | first, u64{mark} << 32 | second);
}

JO_HOST_DEVICE bool is_marked(const Cell& cell, u32 mark) {
  return cell.mark(0) == mark && cell.mark(1) == mark;
}

// Waits for cell `index` of each slot whose bit is set in `wanted`. Slot i is written by rank i,
// modulo the group's size. All loads of a poll are in flight at once.
template <int kSlots>
JO_HOST_DEVICE bool await_cells(Call& call, Cell* const* slots, u32 wanted, int index,
                                Cell (&cells)[kSlots]) {
  const u32 mark = mark_of(call);
  const auto missing_writer = [&] {
    int missing = 0;
    JO_UNROLL
    for (int i = 0; i < kSlots; ++i) missing = is_marked(cells[i], mark) ? missing : i;
    return missing % call.ranks;
  };
  // Slots that are not wanted hold zeros that count as come.
  JO_UNROLL
  for (int i = 0; i < kSlots; ++i) cells[i] = {u64{mark} << 32, u64{mark} << 32};
  return await_or_blame(call, call.timeout_ns, FaultKind::kSilent, missing_writer, [&] {
    u32 differences = 0;
    JO_UNROLL
    for (int i = 0; i < kSlots; ++i) load_cell_if(wanted >> i & 1, slots[i] + index, cells[i]);
    JO_UNROLL
    for (int i = 0; i < kSlots; ++i)
      differences |= (cells[i].mark(0) ^ mark) | (cells[i].mark(1) ^ mark);
    return differences == 0;
  });
}

// The next packets for these cells come two calls later, after this kernel has ended.
JO_HOST_DEVICE void clear_cells(Cell* const* slots, u32 wanted, int index) {
  JO_UNROLL
  for (int i = 0; i < kMaxRanks; ++i) {
    store_cell_if(wanted >> i & 1, slots[i] + index, 0, 0);
  }
}

}  // namespace jax_overlap
