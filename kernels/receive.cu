// First stage: brings the request's sizes and addresses from the host, once. Reads of one host
// address are served one at a time, so every block asking for itself would cost tens of microseconds.
//
// Reads   mailbox.request
// Writes  its fields to the state; zeros in rewritten_sizes
#include "common.cuh"

STAGE(receive, 1) {
    __shared__ Request request;
    await_previous_stage();
    // Neighbouring lanes read neighbouring words, which crosses the bus as one read.
    if (threadIdx.x < sizeof(Request) / 4) ((u32*)&request)[threadIdx.x] = ((const u32*)b.mailbox)[threadIdx.x];
    __syncthreads();
    if (threadIdx.x == 0) {
        b.state->size = b.state->input_size = request.size;
        b.state->units = request.units;
        b.state->separators = request.separators;
        b.state->drops_separators = request.drops_separators;
        b.state->room = request.room;
        b.state->output = request.output;
        b.state->input = request.input;
    }
    for (u32 tile = threadIdx.x; tile < tiles_for(request.units); tile += THREADS) b.rewritten_sizes[tile] = 0;
}
