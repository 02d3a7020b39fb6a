// First stage: brings the request's size and destination from the host, once. Reads of one host
// address are served one at a time, so every block asking for itself would cost tens of microseconds.
//
// Reads   mailbox.request
// Writes  state.size, state.room, state.output
#include "common.cuh"

STAGE(receive, 1) {
    await_previous_stage();
    if (threadIdx.x) return;
    const Request request = b.mailbox->request;
    b.state->size = request.size;
    b.state->room = request.room;
    b.state->output = request.output;
}
