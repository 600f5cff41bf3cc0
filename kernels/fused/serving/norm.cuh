// A warp's work on a span of one row of a reduction's result: its norms.
#pragma once

#include "kernels/fused/serving/post.cuh"

namespace jax_overlap::serving {

template <DType kDType>
class RowNorm {
 public:
  JO_DEVICE RowNorm(const Job& job, Call& call, int span)
      : job_(job),
        plan_(job.plan),
        call_(call),
        row_(plan_.row_spans.quotient(span)),
        first_column_(plan_.row_spans.remainder(span) * plan_.span_columns),
        start_(u32(row_ * plan_.columns) * element_bytes(kDType)) {}

  // It calls `begin` once it waits for no other errand. False on a fault.
  template <typename Begin>
  JO_DEVICE bool run(Begin begin) const {
    const auto whole = [&] { return arrivals(call_, kPiecesDone) == u32(plan_.pieces); };
    if (!await_own(call_, whole)) return false;
    begin();
    float squares = sum_squares();
#pragma unroll 1
    for (int late = !plan_.early_norm.exists(); late <= plan_.norm.exists(); ++late) {
      const Norm& norm = late ? plan_.norm : plan_.early_norm;
      const float factor =
          1 / sqrtf(total(squares) / plan_.columns + __uint_as_float(norm.epsilon));
      if (plan_.folds) {
        u32& slot = call_.rows_done[plan_.factors() + row_];
        if (ptx::lane_now() == 0)
          within_rank(slot).store(__float_as_uint(factor) | kFactorMark, kRelaxed);
        return true;
      }
      squares = scale(norm, factor, late);
    }
    __syncwarp();
    if (ptx::lane_now() == 0) count_arrival(call_, kSpansDone);
    return true;
  }

 private:
  JO_DEVICE static float total(float own) {
#pragma unroll
    for (int reach = 1; reach < 32; reach *= 2) {
      own += __shfl_sync(ptx::kAllLanes, own, ptx::lane_now() ^ reach);
    }
    return own;
  }

  JO_DEVICE static float squares_in(uint4 vector) {
    Values values;
    unpack<kDType>(values, vector);
    float squares = 0;
#pragma unroll
    for (const float value : values) squares += value * value;
    return squares;
  }

  JO_DEVICE u32 offset_of(int column) const { return start_ + column * element_bytes(kDType); }

  JO_DEVICE uint4 load(const std::byte* array, int column, int end) const {
    return ptx::load_vector_if(array != nullptr && column < end, array + offset_of(column));
  }

  // Of this lane's cells in the whole row.
  JO_DEVICE float sum_squares() const {
    constexpr int kBatch = kSquaredCells;
    float squares = 0;
#pragma unroll 1
    for (int first = 0; first < plan_.columns; first += kBatch * kWarpColumns) {
      uint4 vectors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + (32 * i + ptx::lane_now()) * kCellColumns;
        vectors[i] = load(job_.arrays.exchanged, column, plan_.columns);
      }
#pragma unroll
      for (const uint4& vector : vectors) squares += squares_in(vector);
    }
    return squares;
  }

  // The early norm adds the residual, in place. Returns the squares of what this lane wrote.
  JO_DEVICE float scale(const Norm& norm, float factor, bool late) const {
    constexpr int kBatch = kScaledCells;
    const std::byte* residual = late ? nullptr : job_.arrays.residual;
    const void* scales = late ? job_.operands.norm_scale : job_.operands.early_norm_scale;
    std::byte* to = late ? static_cast<std::byte*>(job_.operands.normed) : job_.arrays.exchanged;
    const int end = min(first_column_ + plan_.span_columns, plan_.columns);
    float squares = 0;
#pragma unroll 1
    for (int first = first_column_; first < end; first += kBatch * kWarpColumns) {
      uint4 vectors[kBatch], residuals[kBatch];
      ScaleCell<kDType> cells[kBatch];
      const auto column = [&](int i) { return first + (32 * i + ptx::lane_now()) * kCellColumns; };
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        vectors[i] = load(job_.arrays.exchanged, column(i), end);
        residuals[i] = load(residual, column(i), end);
        cells[i] = ScaleCell<kDType>::load_if(column(i) < end, norm, scales, column(i));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool exists = column(i) < end;
        Values values, weights;
        unpack<kDType>(values, vectors[i]);
        cells[i].widen(norm, weights);
#pragma unroll
        for (int j = 0; j < kCellColumns; ++j) values[j] = values[j] * factor * weights[j];
        if (residual != nullptr) Vector<kDType>::add(values, residuals[i]);
        const uint4 result = Vector<kDType>::pack(values);
        squares += exists ? squares_in(result) : 0;
        ptx::store_vector_if(exists, to + offset_of(column(i)), result);
      }
    }
    return squares;
  }

  const Job& job_;
  const Plan& plan_;
  Call& call_;
  const int row_, first_column_;
  const u32 start_;
};

}  // namespace jax_overlap::serving
