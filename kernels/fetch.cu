// Copies spans or a batch from pinned host memory to the device, where the next stage can search them.
//
// Reads   state.input
// Writes  fetched; backslashes_only: for each stretch of FETCH_STRETCH bytes, whether it holds nothing else
// A warp owns a stretch, and a thread 16 bytes.
#include "common.cuh"

static_assert(FETCH_STRETCH == 32 * sizeof(uint4), "a warp copies one stretch at a time");

STAGE(fetch, 8) {
    constexpr u32 BACKSLASHES = 0x01010101u * '\\';
    await_previous_stage();
    const u32 size = b.state->input_size;
    const uint4* input = (const uint4*)b.state->input;
    for (u32 stretch = blockIdx.x * WARPS + warp_id(); stretch * FETCH_STRETCH < size; stretch += gridDim.x * WARPS) {
        const u32 index = 32 * stretch + lane_id();
        const uint4 bytes = read_over_bus(input + index);
        ((uint4*)b.fetched)[index] = bytes;
        const bool others =
            (bytes.x ^ BACKSLASHES) | (bytes.y ^ BACKSLASHES) | (bytes.z ^ BACKSLASHES) | (bytes.w ^ BACKSLASHES);
        const u32 lanes = __ballot_sync(FULL_WARP, others);
        if (lane_id() == 0) b.backslashes_only[stretch] = !lanes;
    }
}
