// Waiting for input that the host is still copying. The copy is the longest step of an encode, so the
// host may launch first and flag each part as it lands (dynamo_graphtok/gpu/feed.py).
#pragma once
#include "common.cuh"

// A poll takes about two microseconds. A host that is later than this is not waited for: it replays again.
constexpr u32 MOST_POLLS = 1000;
constexpr u64 ALL_PARTS = ~0ull;

// Reads of one host address queue, so only one waiting block at a time asks, and tells the others.
DEVICE void poll_host(const Buffers& b) {
    volatile State* state = b.state;
    if (state->polling || atomicOr(&b.state->polling, 1)) return __nanosleep(200);
    __threadfence();  // with the fence below, hands `polls` and `parts` from one asker to the next
    u64 parts = *(volatile u64*)&b.mailbox->parts;
    if (parts & ~state->parts) __threadfence_system();  // the text is read after its flag
    state->polls = state->polls + 1;
    if (state->polls > MOST_POLLS) {
        atomicMax(&b.state->failure, STATUS_LATE_INPUT);
        parts = ALL_PARTS;
    }
    state->parts = state->parts | parts;
    __threadfence();
    state->polling = 0;
}

// Returns once bytes `first` to `last` of the input are there. For one thread, ahead of a barrier.
DEVICE void await_input(const Buffers& b, u32 part_bytes, u32 first, u32 last) {
    const u64 needed = 1ull << 8 * (first / part_bytes) | 1ull << 8 * (last / part_bytes);
    while (needed & ~*(volatile u64*)&b.state->parts) poll_host(b);
    __threadfence();  // the text is read after the flag that another block passed on
}
