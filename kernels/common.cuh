// Types, the request's state, and block-wide helpers. The constants and `Buffers` are generated from
// graphs/encode.toml and the tokenizer's tables; see tokenizer/gpu/plan.py.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(16) Request {
    u32 size;  // bytes of input
    u32 room;  // ids that fit at `output`
    u32* output;
    u32 units;             // in an input that is not plain UTF-8: see rewrite.cuh
    u32 separators;        // SEPARATOR_BYTEs in a batch: aliases (added.cuh) that stand between its texts
    const u8* input;       // in pinned host memory or on the device
    u32 drops_separators;  // whether their ids are left out of the output
};

// Shared with the host, which fills the request and clears `reply` before each replay.
struct Mailbox {
    Request request;
    u64 unused[10];  // the host polls `reply`: keep it off the line that the device reads
    u64 reply;       // bytes of text << 40 | status << 32 | number of ids
};

enum Queue { UP_TO_8, UP_TO_16, UP_TO_32, UP_TO_CHUNK, QUEUES };

// All zero between requests: the last block of `emit` clears it.
struct alignas(16) State {
    u32 size;       // live bytes
    u32 failure;    // a status that stops the later stages
    u32 needs_nfc;  // NFC, a stripping token or a prefix may change the text, so `normalize` writes it to `normal`
    u32 normal_size;
    u32 queued[QUEUES];
    u32 long_pieces;
    u32 declined;  // a status from the merging stages, which only `emit` reads
    u32 nfc_failure;
    u32 nfc_ticket;
    u32 total;
    u32 blocks_done;
    u32 room;
    u32* output;
    u32 input_size;  // as the host gave it; `size` is that of the UTF-8 made from it
    u32 units;
    u32 rewrite_ticket;
    u32 separators;
    u32 separators_seen;
    u32 drops_separators;
    const u8* input;
};

static_assert(sizeof(State) <= 128, "its size in graphs/encode.toml");

#include "generated.cuh"

#define DEVICE static __device__ __forceinline__
#define STAGE(name, blocks_per_sm) \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_sm) name(const Buffers b)

constexpr u32 FULL_WARP = 0xFFFFFFFFu;
constexpr u32 NONE = 0xFFFFFFFFu;
constexpr u32 WARPS = THREADS / 32;
constexpr u32 GROUP = TILE / THREADS;
constexpr u32 END_BYTE = 0xFF;  // stands after the text, where it reads as an added token
static_assert(GROUP == 8, "a thread owns one 64-bit word of text and one byte of `starts`");

// On Hopper a stage starts as the last blocks of the one before it exit, without the usual gap.
// This waits until that stage's writes are visible.
DEVICE void await_previous_stage() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Reads 16 bytes that may be in host memory. Asking for whole 256-byte lines makes fewer trips over the bus.
DEVICE uint4 read_over_bus(const uint4* address) {
#ifdef __CUDA_ARCH__
    uint4 bytes;
    asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bytes.x), "=r"(bytes.y), "=r"(bytes.z), "=r"(bytes.w)
                 : "l"(address));
    return bytes;
#else
    return *address;
#endif
}

DEVICE u32 lane_id() { return threadIdx.x & 31; }
DEVICE u32 warp_id() { return threadIdx.x >> 5; }
DEVICE u32 byte_of(u64 word, u32 index) { return (u32)(word >> 8 * index) & 0xFF; }
DEVICE u32 low_bits(u32 count) { return count >= 32 ? FULL_WARP : (1u << count) - 1; }

// Position `size` is in a live tile too, so that the end of the text can be marked like any boundary.
DEVICE u32 tiles_for(u32 size) { return size / TILE + 1; }

// The text that the stages after `normalize` work on. It has no tiles once the request has failed.
struct Text {
    const u8* bytes;
    u32 size;
    u32 tiles;
};

DEVICE Text live_text(const Buffers& b) {
    const uint4 head = *(const uint4*)b.state;  // size, failure, needs_nfc, normal_size
    const bool normal = NORMALIZES && head.z;
    const u32 size = normal ? head.w : head.x;
    const bool failed = head.y || (normal && b.state->nfc_failure);
    return {normal ? b.normal : b.raw, size, failed ? 0 : tiles_for(size)};
}

// The bits of the group at `position` that lie before `end`.
DEVICE u32 group_bits_before(u32 position, u32 end) { return position < end ? low_bits(end - position) & 0xFF : 0; }

// A thread's eight bits of `starts`, with the end of the text marked and nothing after it.
DEVICE void store_starts(const Buffers& b, u32 position, u32 size, u32 bits) {
    const u32 end_bit = size - position < GROUP ? 1u << (size - position) : 0;
    ((u8*)b.starts)[position / GROUP] = (bits & group_bits_before(position, size)) | end_bit;
}

struct Sums {
    u32 before;  // over the lower threads
    u32 total;
};

// Every thread of the block must call this. It begins and ends its use of shared memory with a barrier.
DEVICE Sums block_sums(u32 value) {
    __shared__ u32 warp_totals[WARPS];
    u32 through = value;
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 lower = __shfl_up_sync(FULL_WARP, through, distance);
        if (lane_id() >= distance) through += lower;
    }
    __syncthreads();
    if (lane_id() == 31) warp_totals[warp_id()] = through;
    __syncthreads();
    Sums sums = {through - value, 0};
    for (u32 warp = 0; warp < WARPS; warp++) {
        sums.before += warp < warp_id() ? warp_totals[warp] : 0;
        sums.total += warp_totals[warp];
    }
    return sums;
}
