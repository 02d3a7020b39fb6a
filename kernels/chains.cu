// Picks added tokens leftmost first, then longest, where candidates overlap (Gemma's runs of "\n").
//
// Reads   found, ids (each candidate's alias)
// Writes  aliases into raw
// A candidate that no earlier one covers is certainly kept. Its thread follows the chain from there,
// for as long as the next byte is covered and so has no thread of its own.
//
//     text   a \n \n \n \n \n b      with tokens of up to three line ends
//     found  0  3 +3 +3 +2 +1 0      + is COVERED
//     kept      ^-------  ^----
#include "added.cuh"

STAGE(chains, 8) {
    await_previous_stage();
    const u32 tiles = b.state->failure ? 0 : tiles_for(b.state->size);
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const u32 position = tile * TILE + GROUP * threadIdx.x;
        const u64 candidates = *(const u64*)(b.found + position);
        for (u32 index = 0; candidates && index < GROUP; index++) {
            u32 found = byte_of(candidates, index), at = position + index;
            if (!found || found & COVERED) continue;
            do {
                const u32 length = found & ~COVERED, next = at + max(length, 1u);
                found = b.found[next];
                if (length) write_alias(b.raw + at, {length, b.ids[at]});
                at = next;
            } while (found & COVERED);
        }
    }
}
