// Looks each piece up whole. That settles about nine in ten, and every added token.
//
// Reads   the live text, starts
// Writes  ids and counts for the pieces that are one token; the others to the queues of misses.
//         A piece too long for one warp is queued in chunks, and listed in long_pieces for `mend`.
// A block owns the pieces that start in its tile, and a thread one piece at a time.
//
//     pieces   def | _tokenizze | (
//     ids      755 |  (queued)  | 7
#include "pieces.cuh"
#include "tables.cuh"

constexpr u32 OVERHANG = LONGEST_WORD + 16;
constexpr u32 SETTLED = 0xFFFF;

// The first start at or after `from`, a multiple of 32. The end of the text is one. For a whole warp.
DEVICE u32 next_start(const Buffers& b, u32 from, u32 size) {
    for (u32 word = from / 32 + lane_id();; word += 32) {
        const u32 bits = word <= size / 32 ? b.starts[word] : 0;
        const u32 nearest = __reduce_min_sync(FULL_WARP, bits ? 32 * word + __ffs(bits) - 1 : NONE);
        if (nearest != NONE) return nearest;
    }
}

DEVICE void queue_chunks(const Buffers& b, const u8* text, uint2 piece) {
    const u32 chunks = chunks_in(piece.y - piece.x);
    u32* queue = b.misses_chunk + atomicAdd(b.state->queued + UP_TO_CHUNK, chunks);
    b.long_pieces[atomicAdd(&b.state->long_pieces, 1)] = piece;
    for (u32 index = 0, start = piece.x; index < chunks; index++) {
        const u32 end = chunk_start(text, piece, index + 1);
        queue[index] = pack_piece(start, end - start);
        start = end;
    }
}

STAGE(lookup, 8) {
    __shared__ __align__(16) u8 window[TILE + OVERHANG];
    __shared__ u16 offsets[TILE];  // of the pieces, in the tile
    __shared__ u16 tickets[TILE];  // place among the tile's misses << 2 | queue
    __shared__ u32 missed[QUEUES], queue_base[QUEUES], uncounted, last_end;
    await_previous_stage();
    const Text text = live_text(b);
    for (u32 tile = blockIdx.x; tile < text.tiles; tile += gridDim.x) {
        const u32 origin = tile * TILE, position = origin + GROUP * threadIdx.x;
        u32 bits = ((const u8*)b.starts)[position / GROUP] & group_bits_before(position, text.size);
        if (threadIdx.x < (TILE + OVERHANG) / 16)
            ((uint4*)window)[threadIdx.x] = ((const uint4*)(text.bytes + origin))[threadIdx.x];
        if (threadIdx.x < QUEUES) missed[threadIdx.x] = 0;
        if (threadIdx.x == 0) uncounted = 0;
        const Sums pieces = block_sums(__popc(bits));
        for (u32 piece = pieces.before; bits; bits &= bits - 1)
            offsets[piece++] = GROUP * threadIdx.x + __ffs(bits) - 1;
        if (warp_id() == 0 && pieces.total) {
            const u32 end = tile + 1 == text.tiles ? text.size : next_start(b, origin + TILE, text.size);
            if (lane_id() == 0) last_end = end - origin;
        }
        __syncthreads();

        const auto length_of = [&](u32 piece) {
            return (piece + 1 < pieces.total ? offsets[piece + 1] : last_end) - offsets[piece];
        };
        for (u32 piece = threadIdx.x; piece < pieces.total; piece += THREADS) {
            const u32 offset = offsets[piece], length = length_of(piece);
            const u32 id = length <= LONGEST_WORD ? find_word(b, window, offset, length) : NONE;
            u32 ticket = SETTLED;
            if (id != NONE) {
                b.ids[origin + offset] = id;
                if (id == SEPARATOR_ID && b.state->drops_separators) atomicAdd(&uncounted, 1);
            } else if (length <= LONGEST_CHUNK) {
                const u32 queue = length <= 8    ? UP_TO_8
                                  : length <= 16 ? UP_TO_16
                                  : length <= 32 ? UP_TO_32
                                                 : UP_TO_CHUNK;
                ticket = atomicAdd(missed + queue, 1) << 2 | queue;
            } else {
                atomicAdd(&uncounted, 1);
                queue_chunks(b, text.bytes, {origin + offset, origin + offset + length});
            }
            tickets[piece] = ticket;
        }
        __syncthreads();

        if (threadIdx.x < QUEUES && missed[threadIdx.x])
            queue_base[threadIdx.x] = atomicAdd(b.state->queued + threadIdx.x, missed[threadIdx.x]);
        if (threadIdx.x == 32)
            b.counts[tile] = pieces.total - uncounted - missed[0] - missed[1] - missed[2] - missed[3];
        __syncthreads();
        for (u32 piece = threadIdx.x; piece < pieces.total; piece += THREADS) {
            const u32 ticket = tickets[piece];
            if (ticket != SETTLED)
                queue_of(b, ticket & 3)[queue_base[ticket & 3] + (ticket >> 2)] =
                    pack_piece(origin + offsets[piece], length_of(piece));
        }
        __syncthreads();
    }
}
