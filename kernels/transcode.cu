// Converts a Python `str` to UTF-8. CPython stores one as an array of code points, 1, 2 or 4 bytes each.
//
// Reads   state.input: state.units code points in state.input_size bytes
// Writes  device_text, state.size
// A thread owns eight code points. A lone surrogate becomes three bytes that `ingest` rejects.
//
//     code points   0063 0061 0066 00E9 4E2D
//     device_text   63   61   66   C3A9 E4B8AD
#include "rewrite.cuh"

// Reads a thread's code points with the widest loads, since each one crosses the bus.
template <typename Point>
DEVICE void transcode_group(const u8* input, u32 first, u32 end, Utf8Writer& out) {
    struct alignas(sizeof(Point) == 1 ? 8 : 16) Group {
        Point points[GROUP];
    };
    const Group group = ((const Group*)input)[first / GROUP];
#pragma unroll
    for (u32 index = 0; index < GROUP; index++)
        if (first + index < end) out.put(group.points[index]);
}

STAGE(transcode, 8) {
    await_previous_stage();
    const u32 width = b.state->input_size / max(b.state->units, 1u);
    const u8* input = b.state->input;
    rewrite<4 * GROUP>(b, [&](u32 first, u32 end, Utf8Writer& out) {
        if (width == 1) transcode_group<u8>(input, first, end, out);
        if (width == 2) transcode_group<u16>(input, first, end, out);
        if (width == 4) transcode_group<u32>(input, first, end, out);
    });
}
