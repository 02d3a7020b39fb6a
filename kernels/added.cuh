// Added tokens. Each one found is overwritten by an alias of the same length, which reads as a single
// character that UTF-8 forbids. Later stages need no second array to know where they are.
//
//     text   h  i  <  e  o  s  >  !
//     raw    h  i  FA 81 80 80 80 !      alias number 10 of the five-byte tokens
#pragma once
#include "utf8.cuh"

// In `found`, the low bits hold the length of the longest added token that starts at a byte. This bit
// says that the byte lies inside a token that starts earlier, whether or not that one is kept.
constexpr u32 COVERED = 0x80;

// Where any token strips white space, an alias's first byte has STRIPS_LEFT and STRIPS_RIGHT and is never
// this one, which stands for a stripped byte until `normalize` drops it.
constexpr u32 ERASED = END_BYTE;

struct Added {
    u32 length;  // 0 for none
    u32 alias;
};

// The longest added token at `text`, whose first byte leads from the trie's root to `node`.
// The end of the text, END_BYTE, leads nowhere.
DEVICE Added longest_added(const Buffers& b, const u8* text, u32 node) {
    Added best = {0, 0};
    for (u32 length = 1; node; length++) {
        const u32 record = __ldg(b.added_nodes + node), edge = record & 0xFFFF;
        if (record >> 16) best = {length, (record >> 16) - 1};
        if (edge == 0xFFFF) break;
        if (edge >= 256) node = __ldg(b.added_branches + (edge - 256) * 256 + text[length]);
        else node = edge == text[length] ? node + 1 : 0;
    }
    return best;
}

// Whether this byte of `raw` is a separator, which parts two texts. Longer aliases may start with the same byte.
DEVICE bool is_separator(const Buffers& b, u32 position) {
    return b.raw[position] == SEPARATOR_BYTE && !is_continuation(b.raw[position + 1]) && b.state->separators;
}

DEVICE void write_alias(u8* text, Added token) {
    text[0] = ALIAS_LEAD | (token.alias & 7);
    u32 digits = token.alias >> 3;
    for (u32 index = 1; index < token.length; index++, digits >>= 6) text[index] = 0x80 | (digits & 63);
}
