// What device code takes from the standard library, which NVRTC lacks. cmake/nvrtc.py includes it
// in the place of the host's headers.
#pragma once

#include <cuda/std/array>
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>

namespace std {

using cuda::std::array, cuda::std::byte, cuda::std::size_t;
using cuda::std::int64_t, cuda::std::uint8_t, cuda::std::uint16_t, cuda::std::uint32_t,
    cuda::std::uint64_t;

// Only the host's code uses these, but headers declare it.
class string;
using string_view = const char*;

}  // namespace std
