// The dense kernels' own source in 16 bits, for the emulated card.
#include "tests/support/hopper/kernels.h"
// After the new definition.
#include "kernels/fused/sm90/half.cu"
