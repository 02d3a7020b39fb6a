// Byte-pair merging by a warp, in the reference's order: the lowest rank first, then the leftmost.
// A merged symbol's number is its rank (dynamo_graphtok/tables/vocabulary.py), so the next merge is
// the minimum of `merged symbol << bits | place`. A symbol stays at the place of its first byte.
#pragma once
#include "tables.cuh"

DEVICE u32 merge_key(const Buffers& b, u32 left, u32 right, u32 place, u32 place_bits) {
    const u32 merged = find_pair(b.pairs, PAIR_SLOTS, left, right);
    return merged == NONE ? NONE : merged << place_bits | place;
}

// The symbol at a byte before any merge, or NONE inside a character that is one symbol.
DEVICE u32 first_symbol(const Buffers& b, const u8* text, u32 position) {
    const u32 byte = text[position];
    if (!BY_CHARACTER) return byte;
    const u32 start = character_start(text, position);
    const u32 symbol = find_pair(b.pairs, PAIR_SLOTS, CHARACTER, decode(four_bytes(text, start)));
    return symbol == NONE ? byte : start == position ? symbol : NONE;
}

DEVICE u32 id_of(const Buffers& b, u32 symbol) {
    const u32 id = __ldg(b.symbol_ids + symbol);
    if (id == DROPPED) b.state->declined = STATUS_DROPPED_BYTE;
    return id;
}

// Records the tokens that start at `position + i` for each bit i, where `lookup` counted none.
DEVICE void add_starts(const Buffers& b, u32 position, u32 bits) {
    const u64 spread = (u64)bits << position % 32;
    for (u32 half = 0; half < 2; half++) {
        const u32 word = position / 32 + half, part = (u32)(spread >> 32 * half);
        if (!part) continue;
        atomicOr(b.starts + word, part);
        atomicAdd(b.counts + word / (TILE / 32), __popc(part));
    }
}

// Up to CAPACITY bytes in shared memory, merged by one warp. Every lane calls every method.
template <u32 CAPACITY>
struct Window {
    static constexpr u32 PLACE_BITS = 9;
    static_assert(CAPACITY <= 1 << PLACE_BITS && SYMBOL_BITS + PLACE_BITS + 1 <= 32, "keys and cells are words");

    u32 cells[CAPACITY];  // bytes spanned << SYMBOL_BITS | symbol; 0 where no symbol starts
    u32 keys[CAPACITY];
    u16 previous[CAPACITY];

    __device__ u32 symbol(u32 place) const { return cells[place] & low_bits(SYMBOL_BITS); }
    __device__ u32 span(u32 place) const { return cells[place] >> SYMBOL_BITS; }

    __device__ void load(const Buffers& b, const u8* text, u32 start, u32 length) {
        __syncwarp();
        for (u32 place = lane_id(); place < length; place += 32) {
            const u32 first = first_symbol(b, text, start + place);
            const u32 bytes = first < 256 ? 1 : utf8_length(text[start + place]);
            cells[place] = first == NONE ? 0 : bytes << SYMBOL_BITS | first;
        }
        __syncwarp();
        for (u32 place = lane_id(); place < length; place += 32) {
            const u32 next = place + span(place);
            const bool paired = next > place && next < length;
            keys[place] = paired ? merge_key(b, symbol(place), symbol(next), place, PLACE_BITS) : NONE;
            if (paired) previous[next] = place;
        }
        __syncwarp();
    }

    __device__ void merge(const Buffers& b, const u8* text, u32 start, u32 length) {
        load(b, text, start, length);
        for (;;) {
            u32 best = NONE;
            for (u32 place = lane_id(); place < length; place += 32) best = min(best, keys[place]);
            best = __reduce_min_sync(FULL_WARP, best);
            if (best == NONE) return;
            const u32 merged = best >> PLACE_BITS, left = best & low_bits(PLACE_BITS);
            const u32 right = left + span(left), next = right + span(right);

            // Lane 0 ranks the new pair on the left, and lane 1 the one on the right.
            const bool on_left = lane_id() == 0;
            const bool ranks = lane_id() < 2 && (on_left ? left > 0 : next < length);
            const u32 place = on_left && left ? previous[left] : left;
            u32 key = NONE;
            if (ranks) {
                const u32 neighbour = symbol(on_left ? place : next);
                key = merge_key(b, on_left ? neighbour : merged, on_left ? merged : neighbour, place, PLACE_BITS);
            }
            __syncwarp();
            if (ranks || lane_id() == 1) keys[place] = key;
            if (lane_id() == 2) {
                cells[left] = (next - left) << SYMBOL_BITS | merged;
                cells[right] = 0;
                keys[right] = NONE;
                if (next < length) previous[next] = left;
            }
            __syncwarp();
        }
    }

    // Stores the ids that start in the 32 places from `first`, below `length`. Returns their bits.
    __device__ u32 store_ids(const Buffers& b, u32 start, u32 first, u32 length) const {
        const u32 place = first + lane_id();
        const bool starts = place < length && cells[place];
        if (starts) b.ids[start + place] = id_of(b, symbol(place));
        return __ballot_sync(FULL_WARP, starts);
    }
};
