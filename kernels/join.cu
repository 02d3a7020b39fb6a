// Puts separators between the texts of a batch, which arrive end to end.
//
// Reads   fetched: the place in the result of each of state.separators, as rising u32s, and then the texts
// Writes  device_text, state.size
// A thread owns eight of the result's state.units bytes.
//
//     fetched       2 3 6  a b c d          the texts are "ab", "" and "cd"
//     device_text   a b FE FE c d FE
#include "common.cuh"

STAGE(join, 8) {
    await_previous_stage();
    const u32 size = b.state->units, separators = b.state->separators;
    const u32* places = (const u32*)b.fetched;
    const u8* texts = b.fetched + sizeof(u32) * separators;
    const auto place_of = [&](u32 separator) { return separator < separators ? places[separator] : NONE; };
    for (u32 position = blockIdx.x * TILE + GROUP * threadIdx.x; position < size; position += gridDim.x * TILE) {
        u32 before = 0;  // separators before `position`
        for (u32 end = separators; before < end;) {
            const u32 middle = (before + end) / 2;
            if (places[middle] < position) before = middle + 1;
            else end = middle;
        }
        u64 word = 0;
        u32 next = place_of(before);
#pragma unroll
        for (u32 index = 0; index < GROUP; index++) {
            const bool separates = position + index == next;
            word |= (u64)(separates ? SEPARATOR_BYTE : texts[position + index - before]) << 8 * index;
            if (separates) next = place_of(++before);
        }
        *(u64*)(b.device_text + position) = word;
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) b.state->size = size;
}
