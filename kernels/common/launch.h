// All that an engine is told about one call.
#pragma once

#include "kernels/common/operands.h"
#include "kernels/common/tuning.h"

namespace jax_overlap {

enum class TraceKind : u64 { kTile = 1, kStage = 2, kPull = 3, kSum = 4 };

// Times are the card's nanosecond clock. Rows that nothing wrote stay zero.
struct TraceEvent {
  TraceKind kind;
  u64 cta;
  u64 claimed;  // The work was taken from its queue.
  u64 ready;    // Its first input had arrived.
  u64 done;
};

// Hooks for tests and for the timeline. All zero in normal use.
struct Instruments {
  // The fused engine's: trace_events() rows. A grouped call has one, and adds to its first word
  // the bytes that it reads of its peers' tokens and sums.
  TraceEvent* trace;
  // Holds back one tile's store and one transfer, named by their place in the queue. On the
  // pipelined engine a tile is a shard's matmul, and a transfer its copy.
  int delayed_tile;
  int delayed_transfer;
  u32 delay_ns;
};

struct Launch {
  Problem problem;
  Operands operands;
  Tuning tuning;
  Instruments instruments;
  Realignment realignment;
  u64 identity;  // A hash of which call of which program this is. It enters the signature.
};

}  // namespace jax_overlap
