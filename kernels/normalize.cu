// Applies NFC, drops the white space that `strip` erased, and puts a space before the text between added
// tokens for a tokenizer that wants one. It ends at once unless an earlier stage saw a reason to run.
//
// Reads   raw
// Writes  normal (END_BYTE after the text), state.normal_size, or state.nfc_failure
// Text falls into segments, each from one independent starter to the next, that normalize independently.
// A thread owns those that start in its eight bytes. It runs them twice: to measure, then to write.
//
//     raw      c | a | f | e U+0301 | !
//     normal   c | a | f | U+00E9   | !
#include "added.cuh"
#include "nfc.cuh"
#include "rewrite.cuh"
#include "tables.cuh"

constexpr u32 LONGEST_SEGMENT = 64;  // characters, decomposed; Unicode's stream-safe limit is 30 marks
constexpr u32 POINT = 0xFFFFFF;      // a decomposed character is its combining class << 24 | code point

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

// Whether the tokenizer puts a space before this character. See `Prefix` in tokenizer/pipeline.py.
DEVICE bool takes_prefix(const Buffers& b, u32 position, u32 point) {
    if (!PREFIX) return false;
    if (position && character_start(b.raw, position - 1) != NONE) return false;
    if (position && PREFIX == PREFIX_FIRST && !is_separator(b, position - 1)) return false;
    return PREFIX == PREFIX_ALWAYS || (point != ' ' && !(BY_CHARACTER && point == BAR));
}

DEVICE void normalize_group(const Buffers& b, u32 first, u32 size, Utf8Writer& out) {
    const u64 word = *(const u64*)(b.raw + first);
    const bool may_follow_alias = PREFIX && (!first || b.raw[first - 1] >= 0x80);
    if (first + GROUP <= size && !((word | b.raw[first + GROUP]) & HIGH_BITS) && !may_follow_alias) {
        for (u32 index = 0; index < GROUP; index++) out.put_byte(byte_of(word, index));
        return;
    }
    for (u32 position = first; position < min(first + GROUP, size); position++) {
        const u32 start = character_start(b.raw, position);
        if (start == NONE && !(STRIPS && b.raw[position] == ERASED)) out.put_byte(b.raw[position]);
        if (start != position) continue;
        const u32 point = decode(four_bytes(b.raw, position));
        if (takes_prefix(b, position, point)) out.put_byte(' ');
        const Properties properties = properties_of(b, point);
        if (!properties.starts_segment() && position && character_start(b.raw, position - 1) != NONE) continue;
        if (!properties.is_unstable() && starts_segment(b, position + utf8_length(b.raw[position]))) {
            out.put(point);
            continue;
        }
        u32 points[LONGEST_SEGMENT];
        const u32 count = compose(b, points, decompose(b, position, points));
        if (!count) b.state->nfc_failure = STATUS_LONG_MARK_RUN;
        for (u32 index = 0; index < count; index++) out.put(points[index] & POINT);
    }
}

STAGE(normalize, 6) {
    __shared__ u32 ticket;
    await_previous_stage();
    const uint4 head = *(const uint4*)b.state;  // size, failure, needs_nfc
    if (head.y || !head.z) return;
    const u32 size = head.x;
    for (;;) {
        if (threadIdx.x == 0) ticket = atomicAdd(&b.state->nfc_ticket, 1);
        __syncthreads();
        const u32 tile = ticket, first = tile * TILE + GROUP * threadIdx.x;
        if (tile >= tiles_for(size)) return;

        Utf8Writer measure = {nullptr, 0};
        normalize_group(b, first, size, measure);
        const Sums in_tile = block_sums(measure.size);
        const u32 offset = offset_of_tile(b.normal_sizes, tile, in_tile.total), end = offset + in_tile.total;

        if (end > b.capacity) {
            b.state->nfc_failure = STATUS_NFC_OVERFLOW;
            continue;
        }
        Utf8Writer write = {b.normal + offset + in_tile.before, 0};
        normalize_group(b, first, size, write);
        if (tile + 1 == tiles_for(size) && threadIdx.x == 0) {
            b.normal[end] = END_BYTE;
            b.state->normal_size = end;
        }
    }
}
