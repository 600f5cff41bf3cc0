// Hands over rows with no fence and no flag, in 33 bytes for every 32. A line is 128 bytes of one
// row, which eight lanes hold as a cell each. The lowest bit of each packet makes way for a mark,
// and travels in the line's tail: a word with a mark of its own.
//
// One bit is enough for a mark, since readers clear what they take.
#pragma once

#include "kernels/protocol/packets.h"

namespace jax_overlap {

static_assert(kLineBytes == kLineCells * sizeof(Cell) + sizeof(u32));

// Its low 16 bits are the displaced ones: those of the cells' first packets, then of their second.
// The 15 above them are free for a stamp.
struct Tail {
  static constexpr u32 kMark = u32{1} << 31, kStamps = 1 << 15;

  u32 word;

  JO_HOST_DEVICE static Tail of(u32 first_bits, u32 second_bits, u32 stamp) {
    return {kMark | stamp % kStamps << 16 | second_bits % 256 << kLineCells | first_bits % 256};
  }
  JO_HOST_DEVICE u32 stamp() const { return word >> 16 & (kStamps - 1); }

  // What the writer of cell `index` had.
  JO_HOST_DEVICE Cell restore(const Cell& cell, int index) const {
    return {cell.packets[0] ^ (~word >> index & 1),
            cell.packets[1] ^ (~word >> (kLineCells + index) & 1)};
  }
};

// A writer's slot in an inbox, which holds `lines` lines and then their tails.
struct LineSlot {
  Cell* cells;
  int lines;

  JO_HOST_DEVICE Cell* cell(int line, int index) const {
    return cells + u32(line * kLineCells + index);
  }
  JO_HOST_DEVICE u32& tail(int line) const { return reinterpret_cast<u32*>(cell(lines, 0))[line]; }

  JO_HOST_DEVICE void post_if(bool condition, int line, int index, const Cell& data,
                              Tail own) const {
    store_cell_if(condition, cell(line, index), data.packets[0] | 1, data.packets[1] | 1);
    store_word_if(condition && index == 0, &tail(line), own.word);
  }

  // The next lines for this place come two calls later, after this kernel has ended.
  JO_HOST_DEVICE void clear_if(bool condition, int line, int index) const {
    store_cell_if(condition, cell(line, index), 0, 0);
    store_word_if(condition && index == 0, &tail(line), 0);
  }
};

// Whether all their packets have come. Left to itself, the compiler makes a slow chain of tests.
template <int kCount>
JO_HOST_DEVICE bool are_marked(const Cell (&cells)[kCount]) {
  u32 marks = 1;
  JO_UNROLL
  for (const Cell& cell : cells) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0x80;" : "+r"(marks) : "r"(cell.word(0)), "r"(cell.word(1)));
#else
    marks &= cell.word(0) & cell.word(1);
#endif
  }
  return marks != 0;
}

// Lines need no signature, so a wait for them outlasts the one that finds a peer absent.
JO_HOST_DEVICE u64 lines_timeout_ns(const Call& call) {
  return call.timeout_ns + call.timeout_ns / 8 + 1000000;
}

}  // namespace jax_overlap
