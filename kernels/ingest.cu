// Brings the text in, and does all that can overlap with reading it from pinned host memory.
//
// Reads   state.input, or device_text if an earlier stage has made the text from units
// Writes  raw (END_BYTE after the text), state.failure for invalid UTF-8, state.needs_nfc.
//         Added tokens become aliases here, unless they can overlap: then `found` and `ids` get every
//         candidate's length and alias, and `chains` picks among them.
// A block owns a tile, and reads a margin on each side that is longer than any added token.
#include "added.cuh"
#if NFC
#include "nfc.cuh"
#endif

constexpr u32 MARGIN = (LONGEST_ADDED / 32 + 1) * 32;
constexpr u32 SPAN = MARGIN + TILE + MARGIN;
static_assert(SPAN / 16 <= THREADS, "one 16-byte load a thread");

// Sixteen bytes of the request: zero before its start, END_BYTE after its end.
DEVICE uint4 fetch(const u8* input, int position, int size) {
    if (position < 0) return {0, 0, 0, 0};
    if (position >= size) return {NONE, NONE, NONE, NONE};
    uint4 bytes = *(const uint4*)(input + position);
    const int live = size - position;
    if (live < 16) {
        bytes.x |= ~low_bits(8 * live);
        bytes.y |= ~low_bits(8 * max(live - 4, 0));
        bytes.z |= ~low_bits(8 * max(live - 8, 0));
        bytes.w |= ~low_bits(8 * max(live - 12, 0));
    }
    return bytes;
}

// Whether the byte at `text` may follow the three before it. `at_end` is for the END_BYTE.
DEVICE bool is_valid_utf8(const u8* text, bool at_end, u32 separator) {
    const auto at = [&](int offset) -> u32 { return text[offset] == separator ? 0 : text[offset]; };
    const u32 byte = at(0), previous = at(-1);
    if (is_continuation(byte) != (previous >= 0xC0 || at(-2) >= 0xE0 || at(-3) >= 0xF0)) return false;
    const bool overlong =
        (byte & 0xFE) == 0xC0 || (previous == 0xE0 && byte < 0xA0) || (previous == 0xF0 && byte < 0x90);
    const bool surrogate = previous == 0xED && byte >= 0xA0;
    const bool too_high = (byte >= 0xF5 && !at_end) || (previous == 0xF4 && byte >= 0x90);
    return !(overlong || surrogate || too_high);
}

#if NFC
// Unicode's quick check, for the characters that start in one group.
DEVICE bool may_need_nfc(const Buffers& b, const u8* window, u32 at) {
    bool suspect = false;
#pragma unroll
    for (u32 offset = at; offset < at + GROUP; offset++) {
        if (window[offset] < 0xC0 || window[offset] >= ALIAS_LEAD) continue;
        const Properties here = properties_of(b, decode(four_bytes(window, offset)));
        suspect |= here.is_unstable();
        const u32 before = here.combining_class() ? character_start(window, offset - 1) : NONE;
        if (before != NONE)
            suspect |= properties_of(b, decode(four_bytes(window, before))).combining_class() > here.combining_class();
    }
    return suspect;
}
#endif

DEVICE void check_group(const Buffers& b, const u8* window, u32 at, u32 position, u32 size) {
    if (!((*(const u64*)(window + at) | *(const u32*)(window + at - 4)) & HIGH_BITS)) return;
    const u32 separator = b.state->separators ? SEPARATOR_BYTE : NONE;  // valid only in a batch
    bool valid = true;
    for (u32 index = 0; index < GROUP; index++)
        valid &= position + index > size || is_valid_utf8(window + at + index, position + index == size, separator);
    if (!valid) b.state->failure = STATUS_INVALID_UTF8;
#if NFC
    if (!may_need_nfc(b, window, at)) return;
    b.state->needs_nfc = 1;
    if (NFC_MOVES_TOKENS) b.state->nfc_failure = STATUS_NORMALIZED_TOKEN;
#endif
}

STAGE(ingest, 8) {
    __shared__ __align__(16) u8 window[SPAN];
    __shared__ __align__(16) u8 result[SPAN];  // the window with aliases, or else the candidates' lengths
    __shared__ u32 covered[SPAN / 32];
    __shared__ u8 starts_added[256];
    static_assert(THREADS == 256, "a thread for each first byte");

    starts_added[threadIdx.x] = __ldg(b.added_branches + threadIdx.x) != 0;
    await_previous_stage();
    const u32 size = b.state->size;
    const u8* input = b.state->units ? b.device_text : b.state->input;
    for (u32 tile = blockIdx.x; tile < tiles_for(size); tile += gridDim.x) {
        const u32 origin = tile * TILE - MARGIN;  // wraps below zero in the first tile
        if (threadIdx.x < SPAN / 16) {
            // The tile comes first, so that its warps read whole aligned lines over the bus.
            const u32 slot = (threadIdx.x + MARGIN / 16) % (SPAN / 16);
            const uint4 bytes = fetch(input, origin + 16 * slot, size);
            ((uint4*)window)[slot] = bytes;
            ((uint4*)result)[slot] = ADDED_OVERLAP ? uint4{0, 0, 0, 0} : bytes;
        }
        if (ADDED_OVERLAP && threadIdx.x < SPAN / 32) covered[threadIdx.x] = 0;
        __syncthreads();

        const u32 at = MARGIN + GROUP * threadIdx.x, position = origin + at;
        check_group(b, window, at, position, size);
        for (u32 offset = threadIdx.x + (tile ? 0 : MARGIN); offset < MARGIN + TILE; offset += THREADS) {
            if (!starts_added[window[offset]]) continue;
            const Added token = longest_added(b, window + offset, __ldg(b.added_branches + window[offset]));
            if (!token.length) continue;
            if (!ADDED_OVERLAP) {
                write_alias(result + offset, token);
                continue;
            }
            result[offset] = token.length;
            if (offset >= MARGIN) b.ids[origin + offset] = token.alias;
            for (u32 from = offset + 1, end = offset + token.length; from < end; from = (from | 31) + 1)
                atomicOr(covered + from / 32, low_bits(end - from) << from % 32);
        }
        __syncthreads();

        *(u64*)(b.raw + position) = *(const u64*)((ADDED_OVERLAP ? window : result) + at);
        if (ADDED_OVERLAP) {
            u64 found = *(const u64*)(result + at);
            for (u32 index = 0; index < GROUP; index++)
                found |= (u64)((covered[at / 32] >> (at % 32 + index) & 1) * COVERED) << 8 * index;
            *(u64*)(b.found + position) = found;
        }
        if (NORMALIZES && threadIdx.x == 0) b.normal_sizes[tile] = 0;
        if (PREFIX && !position) b.state->needs_nfc = 1;
        __syncthreads();
    }
}
