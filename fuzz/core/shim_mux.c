// What the shim reads from a runtime that may have been taken over.
#include "harness.h"

#include "shim.c"

TARGET {
    awaited = size % 2 ? PAUSED : READY;
    check_mux(data, size, 0, shim_hear);
    assert(strlen(obstacle) <= LONGEST_OBSTACLE);
    return 0;
}
