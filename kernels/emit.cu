// Last stage: packs the ids in order and writes them where the host asked, then answers the mailbox.
//
// Reads   starts, ids, counts
// Writes  the output, mailbox.reply; clears the state for the next request.
//         For a batch, separator_places: the index in the output of each separator's id, in any order.
//         If the request drops those ids, it is the index of the id that follows.
// A block owns a tile, whose place in the output is the sum of the counts before it.
//
//     starts   1   0 0 1   0 1
//     ids      755 . . 282 . 7      ->      755 282 7
#include "common.cuh"

// Run by one thread of each block, after a barrier. The last block to arrive writes the reply.
DEVICE void finish(const Buffers& b, u32 room) {
    __threadfence_system();  // this block's ids reach their destination before it counts as done
    if (atomicAdd(&b.state->blocks_done, 1) + 1 < gridDim.x) return;
    __threadfence_system();  // and every block's are seen here before the reply is
    const volatile State* state = b.state;
    const u32 total = state->total;
    const u32 failures[] = {state->failure, state->nfc_failure, state->declined, total > room ? STATUS_NFC_OVERFLOW : 0,
                            state->separators_seen != state->separators ? STATUS_INVALID_UTF8 : 0};
    u32 status = 0;
    for (const u32 failure : failures) status = status ? status : failure;
    *(volatile u64*)&b.mailbox->reply = (u64)state->size << 40 | (u64)(status ? status : STATUS_DONE) << 32 | total;
    *b.state = {};
}

STAGE(emit, 8) {
    __shared__ u32 packed[TILE];
    await_previous_stage();
    const Text text = live_text(b);
    const u32 room = b.state->room, separators = b.state->separators;
    const bool drops = b.state->drops_separators;
    u32* output = b.state->output;
    for (u32 tile = blockIdx.x; tile < text.tiles; tile += gridDim.x) {
        const u32 position = tile * TILE + GROUP * threadIdx.x;
        u32 bits = ((const u8*)b.starts)[position / GROUP] & group_bits_before(position, text.size);
        const uint4 low = *(const uint4*)(b.ids + position), high = *(const uint4*)(b.ids + position + 4);
        u32 earlier = 0;
        for (u32 other = threadIdx.x; other < tile; other += THREADS) earlier += b.counts[other];

        const u32 ids[GROUP] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        u32 separator_bits = 0;
        if (separators) {
#pragma unroll
            for (u32 index = 0; index < GROUP; index++) separator_bits |= bits & (ids[index] == SEPARATOR_ID) << index;
            if (drops) bits &= ~separator_bits;
        }
        const Sums tokens = block_sums(__popc(bits));
#pragma unroll
        for (u32 index = 0; index < GROUP; index++)
            if (bits >> index & 1) packed[tokens.before + __popc(bits & low_bits(index))] = ids[index];
        const u32 offset = block_sums(earlier).total;
        if (tile + 1 == text.tiles && threadIdx.x == 0) b.state->total = offset + tokens.total;

        // Each warp writes one aligned 128-byte line at a time, which the bus carries as one packet.
        const u32 skew = (u32)((u64)(output + offset) / 4 % 32);
        for (u32 slot = threadIdx.x; slot < skew + tokens.total; slot += THREADS)
            if (slot >= skew && offset + slot - skew < room) output[offset + slot - skew] = packed[slot - skew];

        for (; separator_bits; separator_bits &= separator_bits - 1) {
            const u32 place = offset + tokens.before + __popc(bits & low_bits(__ffs(separator_bits) - 1));
            const u32 seen = atomicAdd(&b.state->separators_seen, 1);
            if (seen < MOST_SEPARATORS) b.separator_places[seen] = place;
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) finish(b, room);
}
