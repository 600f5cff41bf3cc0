// The source of the kernels with an activation, for the emulated card.
#include "tests/support/hopper/kernels.h"
// After the new definition.
#include "kernels/fused/sm90/activated.cu"
