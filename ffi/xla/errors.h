// No exception may cross into XLA, so each handler runs its body through this.
#pragma once

#include <stdexcept>

#include "xla/ffi/api/ffi.h"

namespace jax_overlap {

template <typename Body>
xla::ffi::Error reporting_errors(Body body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return xla::ffi::Error::InvalidArgument(error.what());
  } catch (const std::exception& error) {
    return xla::ffi::Error(xla::ffi::ErrorCode::kFailedPrecondition, error.what());
  }
}

}  // namespace jax_overlap
