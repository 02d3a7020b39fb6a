// Cuts text that has no pre-tokenizer (Gemma) wherever no token can span two neighbouring characters.
// BPE never merges across such a cut, so the pieces give the ids of the whole.
//
// Reads   the live text
// Writes  starts
//
//     text     _ f ( x ) _ _ y      _ is a space, which stands for U+2581
//     starts   1 0 1 1 1 1 0 0
#include "tables.cuh"

DEVICE u32 spaced(u32 point) { return point == 0x2581 ? ' ' : point; }

// Mirrors `_join_bits` in dynamo_graphtok/tables/vocabulary.py.
DEVICE bool may_join(const Buffers& b, u32 left, u32 right) {
    const u32 bit = (left | right) < 128 ? left << 7 | right : (u32)(mix(left, right) >> (64 - JOIN_BITS)) | 1 << 14;
    return __ldg(b.joins + bit / 8) >> bit % 8 & 1;
}

STAGE(split_pairs, 8) {
    await_previous_stage();
    const Text text = live_text(b);
    for (u32 tile = blockIdx.x; tile < text.tiles; tile += gridDim.x) {
        const u32 position = tile * TILE + GROUP * threadIdx.x;
        const u64 word = *(const u64*)(text.bytes + position);
        const u32 next = *(const u32*)(text.bytes + position + GROUP);
        const u32 start = position ? character_start(text.bytes, position - 1) : NONE;
        u32 previous = start == NONE ? NONE : spaced(decode(four_bytes(text.bytes, start))), bits = 0;
#pragma unroll
        for (u32 index = 0; index < GROUP; index++) {
            const u32 lead = byte_of(word, index);
            const u32 point = lead >= ALIAS_LEAD ? NONE : spaced(decode(four_bytes(word, next, index)));
            const bool joined = may_join(b, previous, point) && previous != NONE && point != NONE;
            bits |= (!is_continuation(lead) && !joined) << index;
            previous = is_continuation(lead) ? previous : point;
        }
        store_starts(b, position, text.size, bits);
    }
}
