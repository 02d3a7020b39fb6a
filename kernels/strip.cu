// Erases the white space that added tokens with `lstrip` or `rstrip` take from beside them.
//
// Reads   raw
// Writes  ERASED over that white space, and state.needs_nfc so that `normalize` closes the gaps;
//         or state.nfc_failure for a run too long to walk
// A thread owns the aliases that start in its eight bytes. Two threads may erase one run from both ends.
// They write the same value, and each stops only at a character that the other has begun to erase.
//
//     raw   a _ _ <lstrip> _ b        _ is a space, and # is ERASED
//     raw   a # # <lstrip> _ b
#include "added.cuh"

constexpr u32 LONGEST_STRIP = 4096;  // characters

// Unicode's White_Space.
DEVICE bool is_white_space(u32 point) {
    if (point < 0x2000) return point - '\t' < 5 || point == ' ' || point == 0x85 || point == 0xA0 || point == 0x1680;
    return point <= 0x200A || point - 0x2028 < 2 || point == 0x202F || point == 0x205F || point == 0x3000;
}

// Erases the character at `start` if it is white space. Returns its length, or else 0.
DEVICE u32 erase_space(const Buffers& b, u32 start) {
    const u32 bytes = four_bytes(b.raw, start), lead = bytes & 0xFF, length = utf8_length(lead);
    if (lead >= ALIAS_LEAD || is_continuation(lead)) return 0;
    for (u32 index = 1; index < length; index++)
        if (!is_continuation(byte_of(bytes, index))) return 0;
    if (!is_white_space(decode(bytes))) return 0;
    for (u32 index = 0; index < length; index++) b.raw[start + index] = ERASED;
    b.state->needs_nfc = 1;
    return length;
}

// Erases the white space that ends at `edge`, or that starts there.
DEVICE void erase_run(const Buffers& b, u32 edge, bool backwards) {
    for (u32 count = 0; count <= LONGEST_STRIP; count++) {
        const u32 start = !backwards ? edge : edge ? character_start(b.raw, edge - 1) : NONE;
        const u32 length = start == NONE ? 0 : erase_space(b, start);
        if (!length) return;
        edge = backwards ? start : start + length;
    }
    b.state->nfc_failure = STATUS_LONG_STRIP;
}

STAGE(strip, 8) {
    await_previous_stage();
    const u32 size = b.state->size, tiles = b.state->failure ? 0 : tiles_for(size);
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const u32 position = tile * TILE + GROUP * threadIdx.x;
        const u64 word = *(const u64*)(b.raw + position);
        for (u32 index = 0; word & HIGH_BITS && index < GROUP && position + index < size; index++) {
            const u32 lead = byte_of(word, index);
            if (lead < ALIAS_LEAD || lead == ERASED || is_separator(b, position + index)) continue;
            if (lead & STRIPS_LEFT) erase_run(b, position + index, true);
            if (lead & STRIPS_RIGHT) erase_run(b, character_boundary(b.raw, position + index + 1), false);
        }
    }
}
