// A warp's work on one piece: the same lines of every rank.
#pragma once

#include "kernels/fused/serving/post.cuh"

namespace jax_overlap::serving {

// `kSources` is the ranks, rounded up to a power of two. A lane's cell i is from source
// i % kSources, in group i / kSources of kWarpLines lines.
template <DType kDType, int kSources>
class Piece {
 public:
  JO_DEVICE Piece(const Job& job, Exchange& exchange, const Errand& errand)
      : job_(job),
        plan_(job.plan),
        exchange_(exchange),
        takes_(errand.kind == Errand::kTake),
        first_(errand.index * kLines),
        end_(min(first_ + kLines, plan_.lines)),
        hop_(takes_ ? plan_.slot_lines - plan_.lines : 0) {}

  // It calls `begin` once it waits for no other errand. False on a fault.
  template <typename Begin>
  JO_DEVICE bool run(Begin begin) {
    if (plan_.kind == Kind::kAllGather && !takes_) {
      begin();
      send_own_rows();
      return true;
    }
    const auto receive = [&](uint4(&vectors)[kPieceCells]) {
      u32 tail;
      if (!await_tail(tail)) return false;
      begin();
      return read(tail, vectors);
    };
    if (!(takes_ ? take(receive) : sum(receive))) return false;
    if (takes_ || !plan_.spreads) count();
    clear();
    return true;
  }

 private:
  static constexpr int kGroups = kPieceCells / kSources, kLines = kGroups * kWarpLines;

  // Where a lane's cell of a group lies among its owner's rows.
  struct Place {
    int line, local, column;
    bool exists;
  };

  JO_DEVICE Place place_at(int group) const {
    const int line = first_ + group * kWarpLines + line_in_warp();
    const int strip = plan_.owned_rows.quotient(line);
    const int column = strip * kStripColumns + cell_in_line() * kCellColumns;
    return {line, line - strip * plan_.owned_rows.value, column,
            line < end_ && column < plan_.columns};
  }

  JO_DEVICE u32 offset_of(int row, int column) const {
    return u32(row * plan_.columns + column) * element_bytes(kDType);
  }

  JO_DEVICE LineSlot slot_of(int source) const {
    return {exchange_.incoming[source], plan_.slot_lines};
  }

  JO_DEVICE void send_own_rows() const {
    const auto* x = static_cast<const std::byte*>(job_.operands.x[0]);
    uint4 vectors[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const Place at = place_at(i);
      vectors[i] = ptx::load_vector_if(at.exists, x + offset_of(at.local, at.column));
    }
#pragma unroll
    for (int i = 0; i < kGroups; ++i) spread(place_at(i).line, vectors[i]);
  }

  JO_DEVICE void spread(int line, uint4 vector) const {
    const Tail tail = tail_of(vector, exchange_.link.stamp());
    const int index = cell_in_line(), place = plan_.slot_lines - plan_.lines + line;
    Cell* slots[kSources];
#pragma unroll
    for (int to = 0; to < kSources; ++to) slots[to] = exchange_.outgoing[to];
#pragma unroll
    for (int to = 0; to < kSources; ++to) {
      LineSlot{slots[to], plan_.slot_lines}.post_if((line < end_) & (to < plan_.ranks), place,
                                                    index, cell_of(vector), tail);
    }
  }

  // Polling whole lines would slow the tiles, so each lane polls one tail.
  JO_DEVICE bool await_tail(u32& tail) const {
    const int lane = ptx::lane_now(), cell = lane / kWarpLines, source = cell % kSources;
    const int line = first_ + cell / kSources * kWarpLines + lane % kWarpLines;
    const bool wanted = (source < plan_.ranks) & (line < end_);
    u32* const word = &slot_of(wanted ? source : 0).tail(hop_ + line);
    tail = Tail::kMark;
    const auto missing = [&] {
      load_word_if(wanted, word, tail);
      return tail >= Tail::kMark ? kNobody : source;
    };
    if (!await_together(exchange_.call, FaultKind::kSilent, missing)) return false;
    if (exchange_.link.ns_per_byte != 0) {
      const u32 age = (exchange_.link.stamp() - Tail{tail}.stamp()) % Tail::kStamps;
      exchange_.link.land(*job_.group, (end_ - first_) * kLineBytes * (plan_.ranks - 1),
                          __reduce_min_sync(ptx::kAllLanes, int(wanted ? age : Tail::kStamps)));
    }
    return true;
  }

  // A tail says nothing of its cells, so their own marks are checked. Those of no rank are zeros.
  JO_DEVICE bool read(u32 tail, uint4 (&vectors)[kPieceCells]) const {
    const int own_line = line_in_warp(), index = cell_in_line();
    Cell cells[kPieceCells];
    const auto missing = [&] {
#pragma unroll
      for (int i = 0; i < kPieceCells; ++i) {
        const int line = first_ + i / kSources * kWarpLines + own_line, source = i % kSources;
        cells[i] = {1, 1};
        load_cell_if(source < plan_.ranks && line < end_, slot_of(source).cell(hop_ + line, index),
                     cells[i]);
      }
      int source = kNobody;
      if (__all_sync(ptx::kAllLanes, are_marked(cells))) return source;
#pragma unroll
      for (int i = 0; i < kPieceCells; ++i) source = are_marked({cells[i]}) ? source : i % kSources;
      return source;
    };
    if (!await_together(exchange_.call, FaultKind::kSilent, missing)) return false;
#pragma unroll
    for (int i = 0; i < kPieceCells; ++i) {
      const Tail own{__shfl_sync(ptx::kAllLanes, tail, i * kWarpLines + own_line)};
      vectors[i] = vector_in(own.restore(cells[i], index));
    }
    return true;
  }

  // Zeros where there is none. An early norm comes before it, and needs the whole row.
  JO_DEVICE uint4 load_residual(bool exists, u32 offset) const {
    const std::byte* residual = job_.arrays.residual;
    return ptx::load_vector_if(exists && residual != nullptr && !plan_.early_norm.exists(),
                               residual + offset);
  }

  JO_DEVICE ScaleCell<kDType> load_scale(const Place& at) const {
    return ScaleCell<kDType>::load_if(at.exists && plan_.folds, plan_.norm,
                                      job_.operands.norm_scale, at.column);
  }

  JO_DEVICE void store_scaled(bool exists, u32 offset, uint4 vector, const Values& scales) const {
    Values values;
    unpack<kDType>(values, vector);
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) values[i] *= scales[i];
    ptx::store_vector_if(exists, static_cast<std::byte*>(job_.operands.normed) + offset,
                         Vector<kDType>::pack(values));
  }

  // These two fetch what they can before they `receive`. The sum is in the order of the ranks, so
  // that every rank gets the same bits.
  JO_DEVICE bool sum(auto receive) const {
    uint4 vectors[kPieceCells], residuals[kGroups];
    ScaleCell<kDType> scale{};
    if (!plan_.spreads) {
      scale = load_scale(place_at(0));
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        const Place at = place_at(i);
        residuals[i] = load_residual(at.exists, offset_of(at.local, at.column));
      }
    }
    if (!receive(vectors)) return false;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const Place at = place_at(i);
      uint4 total = VectorSum<kDType, kDType>(job_.operands.epilogue[0], at.exists * at.column)
                        .of(reinterpret_cast<uint4(&)[kSources]>(vectors[i * kSources]));
      if (plan_.spreads) {
        spread(at.line, total);
        continue;
      }
      const u32 offset = offset_of(at.local, at.column);
      total = sum_of<kDType>(total, residuals[i]);
      ptx::store_vector_if(at.exists, job_.arrays.exchanged + offset, total);
      if (!plan_.folds) continue;
      Values scales;
      scale.widen(plan_.norm, scales);
      if (i + 1 < kGroups) scale = load_scale(place_at(i + 1));
      store_scaled(at.exists, offset, total, scales);
    }
    return true;
  }

  JO_DEVICE bool take(auto receive) const {
    const u32 owner_bytes = offset_of(plan_.segment.value, 0);
    u32 offsets[kGroups];
    int owners[kGroups];  // That have such a row.
    uint4 vectors[kPieceCells], residuals[kPieceCells];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const Place at = place_at(i);
      const int row = plan_.row_of({0, at.local});
      offsets[i] = offset_of(row, at.column);
      owners[i] = at.exists * min(plan_.ranks, plan_.segment.quotient(plan_.rows - 1 - row) + 1);
    }
    const auto exists = [&](int i) { return i % kSources < owners[i / kSources]; };
    const auto offset = [&](int i) { return offsets[i / kSources] + i % kSources * owner_bytes; };
#pragma unroll
    for (int i = 0; i < kPieceCells; ++i) residuals[i] = load_residual(exists(i), offset(i));
    ScaleCell<kDType> scale = load_scale(place_at(0));
    if (!receive(vectors)) return false;
#pragma unroll
    for (int i = 0; i < kPieceCells; ++i) {
      if (job_.arrays.residual != nullptr) vectors[i] = sum_of<kDType>(vectors[i], residuals[i]);
      ptx::store_vector_if(exists(i), job_.arrays.exchanged + offset(i), vectors[i]);
    }
    if (!plan_.folds) return true;
    Values scales;
#pragma unroll
    for (int i = 0; i < kPieceCells; ++i) {
      if (i % kSources == 0) scale.widen(plan_.norm, scales);
      if (i % kSources == 0 && i + kSources < kPieceCells) {
        scale = load_scale(place_at(i / kSources + 1));
      }
      store_scaled(exists(i), offset(i), vectors[i], scales);
    }
    return true;
  }

  // Pairs with the waits of the second matmul and of the norm.
  JO_DEVICE void count() const {
    if (!plan_.streams() && plan_.spans == 0) return;
    const auto add = [&](int counter, int amount) {
      within_rank(exchange_.call.rows_done[counter]).fetch_add(amount, kCountOrder);
    };
    __syncwarp();
    fence_within_rank();
    const int lane = ptx::lane_now(), rows = plan_.owned_rows.value;
    if (lane == 0 && plan_.spans > 0) add(kPiecesDone, 1);
    const int strip = plan_.owned_rows.quotient(first_) + lane;
    const int lines = min(end_, (strip + 1) * rows) - max(first_, strip * rows);
    if (lines > 0 && plan_.streams()) add(kStripCounters + strip, lines);
    __syncwarp();
  }

  JO_DEVICE void clear() const {
#pragma unroll 1
    for (int first = first_; first < end_; first += kWarpLines) {
      const int line = first + line_in_warp();
#pragma unroll
      for (int source = 0; source < kSources; ++source) {
        slot_of(source).clear_if(source < plan_.ranks && line < end_, hop_ + line, cell_in_line());
      }
    }
  }

  const Job& job_;
  const Plan& plan_;
  Exchange& exchange_;
  const bool takes_;
  const int first_, end_;  // Its lines.
  const int hop_;          // Where this hop's lines start in a slot.
};

}  // namespace jax_overlap::serving
