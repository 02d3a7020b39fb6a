// NFC. It ends at once unless `ingest` saw a character that may change.
//
// Reads   raw
// Writes  normal (END_BYTE after the text), state.normal_size, or state.nfc_failure
// Text falls into segments, each from one independent starter to the next, that normalize independently.
// A thread owns those that start in its eight bytes. It runs them twice: to measure, then to write.
//
//     raw      c | a | f | e U+0301 | !
//     normal   c | a | f | U+00E9   | !
#include "nfc.cuh"
#include "tables.cuh"

constexpr u32 LONGEST_SEGMENT = 64;  // characters, decomposed; Unicode's stream-safe limit is 30 marks
constexpr u32 POINT = 0xFFFFFF;      // a decomposed character is its combining class << 24 | code point

// Counts bytes, and stores them if it has somewhere to.
struct Sink {
    u8* bytes;
    u32 size;
    __device__ void put_byte(u32 byte) {
        if (bytes) bytes[size] = byte;
        size++;
    }
    __device__ void put(u32 point) {
        const u32 trailing = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        put_byte(trailing ? (0xFF80 >> trailing & 0xFF) | point >> 6 * trailing : point);
        for (u32 left = trailing; left--;) put_byte(0x80 | (point >> 6 * left & 63));
    }
};

DEVICE bool starts_segment(const Buffers& b, u32 position) {
    return b.raw[position] >= ALIAS_LEAD || properties_of(b, decode(four_bytes(b.raw, position))).starts_segment();
}

// Decomposes the segment at `position` into canonical order. Returns its length, or 0 if too long.
DEVICE u32 decompose(const Buffers& b, u32 position, u32* points) {
    u32 count = 0;
    do {
        const u32 whole = decode(four_bytes(b.raw, position));
        const Properties properties = properties_of(b, whole);
        const u32 parts = properties.decomposed_length();
        for (u32 part = 0; part < max(parts, 1u); part++) {
            if (count == LONGEST_SEGMENT) return 0;
            const u32 point = parts ? __ldg(b.decompositions + properties.decomposition() + part) : whole;
            const u32 combining_class = properties_of(b, point).combining_class();
            u32 at = count++;
            for (; combining_class && at && points[at - 1] >> 24 > combining_class; at--) points[at] = points[at - 1];
            points[at] = combining_class << 24 | point;
        }
        position += utf8_length(b.raw[position]);
    } while (!starts_segment(b, position));
    return count;
}

DEVICE u32 compose(const Buffers& b, u32* points, u32 count) {
    u32 kept = 0, starter = NONE;
    for (u32 index = 0; index < count; index++) {
        const u32 point = points[index];
        if (starter != NONE && (kept == starter + 1 || points[kept - 1] >> 24 < point >> 24)) {
            const u32 composite = find_pair(b.compositions, b.composition_slots, points[starter], point & POINT).z;
            if (composite != NONE) {
                points[starter] = composite;
                continue;
            }
        }
        if (!(point >> 24)) starter = kept;
        points[kept++] = point;
    }
    return kept;
}

DEVICE void normalize_group(const Buffers& b, u32 first, u32 size, Sink& sink) {
    const u64 word = *(const u64*)(b.raw + first);
    if (first + GROUP <= size && !((word | b.raw[first + GROUP]) & HIGH_BITS)) {
        for (u32 index = 0; index < GROUP; index++) sink.put_byte(byte_of(word, index));
        return;
    }
    for (u32 position = first; position < min(first + GROUP, size); position++) {
        const u32 start = character_start(b.raw, position);
        if (start == NONE) sink.put_byte(b.raw[position]);
        if (start != position) continue;
        const u32 point = decode(four_bytes(b.raw, position));
        const Properties properties = properties_of(b, point);
        if (!properties.starts_segment() && position && character_start(b.raw, position - 1) != NONE) continue;
        if (!properties.is_unstable() && starts_segment(b, position + utf8_length(b.raw[position]))) {
            sink.put(point);
            continue;
        }
        u32 points[LONGEST_SEGMENT];
        const u32 count = compose(b, points, decompose(b, position, points));
        if (!count) b.state->nfc_failure = STATUS_LONG_MARK_RUN;
        for (u32 index = 0; index < count; index++) sink.put(points[index] & POINT);
    }
}

STAGE(normalize, 6) {
    __shared__ u32 ticket;
    await_previous_stage();
    const uint4 head = *(const uint4*)b.state;  // size, failure, needs_nfc
    if (head.y || !head.z) return;
    const u32 size = head.x;
    for (;;) {
        // Tiles are taken in order, so every tile that this block waits for is already running.
        if (threadIdx.x == 0) ticket = atomicAdd(&b.state->nfc_ticket, 1);
        __syncthreads();
        const u32 tile = ticket, first = tile * TILE + GROUP * threadIdx.x;
        if (tile >= tiles_for(size)) return;

        Sink measure = {nullptr, 0};
        normalize_group(b, first, size, measure);
        const Sums in_tile = block_sums(measure.size);
        // The size is the whole message, so no fence is needed on either side.
        volatile u32* sizes = b.normal_sizes;
        if (threadIdx.x == 0) sizes[tile] = 1 + in_tile.total;
        u32 earlier = 0;
        for (u32 other = threadIdx.x; other < tile; other += THREADS) {
            while (!sizes[other]) __nanosleep(50);
            earlier += sizes[other] - 1;
        }
        const u32 offset = block_sums(earlier).total, end = offset + in_tile.total;

        if (end > b.capacity) {
            b.state->nfc_failure = STATUS_NFC_OVERFLOW;
            continue;
        }
        Sink write = {b.normal + offset + in_tile.before, 0};
        normalize_group(b, first, size, write);
        if (tile + 1 == tiles_for(size) && threadIdx.x == 0) {
            b.normal[end] = END_BYTE;
            b.state->normal_size = end;
        }
    }
}
