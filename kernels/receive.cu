// First stage: brings the request's size and destination from the host, once. Reads of one host
// address are served one at a time, so every block asking for itself would cost tens of microseconds.
//
// Reads   mailbox.request
// Writes  state.request, state.size
#include "common.cuh"

STAGE(receive, 1) {
    await_previous_stage();
    if (threadIdx.x >= sizeof(Request) / 16) return;
    const uint4 piece = ((const uint4*)&b.mailbox->request)[threadIdx.x];  // one read for the warp
    ((uint4*)&b.state->request)[threadIdx.x] = piece;
    if (threadIdx.x == 0) b.state->size = piece.x;
}
