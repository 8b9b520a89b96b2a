// Decoded pictures to an engine's input, in one pass: colour conversion, EXIF orientation, bilinear scaling, padding.
// Mirrors detection/image/letterbox.py. One thread makes one pixel; blockIdx.z is the picture.
#include "half.cuh"

enum Colour { RGB, GREY, YCBCR, NV12 };

// A video frame's matrix and range, as in detection/image/yuv.py.
struct Colours {
    float black, gain, red_cr, green_cb, green_cr, blue_cb;
};

struct Job {
    const unsigned char* planes[3];
    int pitch, chroma_pitch;
    int stored_width, stored_height;
    int colour;
    int subsampling_x, subsampling_y;
    int orientation;
    int window_left, window_top, window_right, window_bottom;  // The part of the upright picture that is shown.
    int left, top, width, height;                              // Where it goes.
    Colours colours;
};

struct Canvas {
    int width, height;
    int bgr;
    float grey, scale;
};

__device__ __forceinline__ float to_level(float value) { return fminf(fmaxf(rintf(value), 0.f), 255.f); }

// Subsampled chroma is interpolated 3:1 towards the nearer sample, as libjpeg does for the photos that calibrate.
__device__ __forceinline__ float chroma(const Job& job, const unsigned char* plane, int x, int y) {
    if (job.subsampling_x == 1) return plane[y * job.chroma_pitch + x] - 128.f;
    const int near_x = x / 2, far_x = min(max(near_x + (x & 1 ? 1 : -1), 0), (job.stored_width - 1) / 2);
    int near_y = y, far_y = y;
    if (job.subsampling_y == 2) {
        near_y = y / 2;
        far_y = min(max(near_y + (y & 1 ? 1 : -1), 0), (job.stored_height - 1) / 2);
    }
    const unsigned char *near = plane + near_y * job.chroma_pitch, *far = plane + far_y * job.chroma_pitch;
    return ((9 * near[near_x] + 3 * near[far_x] + 3 * far[near_x] + far[far_x] + 8 - (x & 1)) >> 4) - 128.f;
}

// Chroma is not interpolated, as FFmpeg's conversion on the CPU does not.
__device__ __forceinline__ float3 video_colour(const Job& job, float luma, int x, int y) {
    const uchar2 pair = ((const uchar2*)(job.planes[1] + y / 2 * job.chroma_pitch))[x / 2];
    const Colours& c = job.colours;
    const float grey = c.gain * (luma - c.black), cb = pair.x - 128.f, cr = pair.y - 128.f;
    return make_float3(to_level(grey + c.red_cr * cr), to_level(grey + c.green_cb * cb + c.green_cr * cr),
                       to_level(grey + c.blue_cb * cb));
}

// The colour at (x, y) of the window.
__device__ __forceinline__ float3 colour_at(const Job& job, int x, int y) {
    x += job.window_left, y += job.window_top;
    const int turn = job.orientation;
    if (turn > 4) {
        const int swapped = x;
        x = y, y = swapped;
    }
    if (turn == 2 || turn == 3 || turn == 7 || turn == 8) x = job.stored_width - 1 - x;
    if (turn == 3 || turn == 4 || turn == 6 || turn == 7) y = job.stored_height - 1 - y;

    const unsigned char* row = job.planes[0] + (size_t)y * job.pitch;
    if (job.colour == RGB) return make_float3(row[3 * x], row[3 * x + 1], row[3 * x + 2]);
    const float luma = row[x];
    if (job.colour == GREY) return make_float3(luma, luma, luma);
    if (job.colour == NV12) return video_colour(job, luma, x, y);
    const float cb = chroma(job, job.planes[1], x, y), cr = chroma(job, job.planes[2], x, y);
    return make_float3(to_level(luma + 1.402f * cr), to_level(luma - 0.344136f * cb - 0.714136f * cr),
                       to_level(luma + 1.772f * cb));
}

__device__ __forceinline__ float3 mix(float3 a, float3 b, float t) {
    return make_float3(a.x + (b.x - a.x) * t, a.y + (b.y - a.y) * t, a.z + (b.z - a.z) * t);
}

// Where a scaled pixel's centre falls in the source.
__device__ __forceinline__ float source_position(int position, int scaled_size, int source_size) {
    return fminf(fmaxf((position + 0.5f) * ((float)source_size / scaled_size) - 0.5f, 0.f), source_size - 1.f);
}

// Grey levels, 0 to 255 in the model's channel order, at (x, y) of its input.
__device__ __forceinline__ float3 letterboxed(const Job& job, const Canvas& canvas, int x, int y) {
    x -= job.left, y -= job.top;
    if (x < 0 || y < 0 || x >= job.width || y >= job.height) return make_float3(canvas.grey, canvas.grey, canvas.grey);

    const int width = job.window_right - job.window_left, height = job.window_bottom - job.window_top;
    float3 c;
    if (width == job.width && height == job.height) {
        c = colour_at(job, x, y);
    } else {
        const float u = source_position(x, job.width, width), v = source_position(y, job.height, height);
        const int x0 = u, y0 = v, x1 = min(x0 + 1, width - 1), y1 = min(y0 + 1, height - 1);
        c = mix(mix(colour_at(job, x0, y0), colour_at(job, x1, y0), u - x0),
                mix(colour_at(job, x0, y1), colour_at(job, x1, y1), u - x0), v - y0);
        c = make_float3(rintf(c.x), rintf(c.y), rintf(c.z));
    }
    return canvas.bgr ? make_float3(c.z, c.y, c.x) : c;
}

__device__ __forceinline__ void store(float* to, float value) { *to = value; }
__device__ __forceinline__ void store(Half* to, float value) { *to = to_half(value); }

template <typename T>
__device__ void write_planar(const Job* __restrict__ jobs, const Canvas& canvas, T* __restrict__ input) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= canvas.width || y >= canvas.height) return;
    const float3 c = letterboxed(jobs[blockIdx.z], canvas, x, y);
    const size_t plane = (size_t)canvas.width * canvas.height;
    T* to = input + blockIdx.z * 3 * plane + y * canvas.width + x;
    store(to, c.x * canvas.scale);
    store(to + plane, c.y * canvas.scale);
    store(to + 2 * plane, c.z * canvas.scale);
}

// The tiled input of engines/graph/stem.py: a black border of 2 pixels, then each 4 x 4 tile as 64 channels in the
// order row, column, colour, with a fourth colour that no weight reads.
struct Tiled {
    bool inside;
    int tiles, tile, pixel;
    float3 levels;

    __device__ Tiled(const Job* __restrict__ jobs, const Canvas& canvas) {
        const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
        const int across = canvas.width / 4 + 1;
        inside = x < canvas.width + 4 && y < canvas.height + 4;
        tiles = across * (canvas.height / 4 + 1), tile = y / 4 * across + x / 4, pixel = y % 4 * 4 + x % 4;
        const bool border = x < 2 || y < 2 || x >= canvas.width + 2 || y >= canvas.height + 2;
        levels = border ? make_float3(0, 0, 0) : letterboxed(jobs[blockIdx.z], canvas, x - 2, y - 2);
    }
};

#define LETTERBOX(name, Element)                                                                                   \
    extern "C" __global__ void name(const Job* __restrict__ jobs, Element* __restrict__ input, int width, int height, \
                                    int bgr, float grey, float scale)

LETTERBOX(planar_fp32, float) { write_planar(jobs, {width, height, bgr, grey, scale}, input); }

LETTERBOX(planar_fp16, Half) { write_planar(jobs, {width, height, bgr, grey, scale}, input); }

// TensorRT's HWC8 layout.
LETTERBOX(tiled_fp16, ushort4) {
    const Tiled at(jobs, {width, height, bgr, grey, scale});
    if (!at.inside) return;
    const float3 c = at.levels;
    input[((size_t)blockIdx.z * at.tiles + at.tile) * 16 + at.pixel] =
        make_ushort4(to_half(c.x * scale), to_half(c.y * scale), to_half(c.z * scale), 0);
}

// TensorRT's CHW32 layout. A grey level less 128 is an INT8 value exactly, so nothing is rounded.
LETTERBOX(tiled_int8, char4) {
    const Tiled at(jobs, {width, height, bgr, grey, scale});
    if (!at.inside) return;
    const float3 c = at.levels;
    input[(((size_t)blockIdx.z * 2 + at.pixel / 8) * at.tiles + at.tile) * 8 + at.pixel % 8] =
        make_char4((int)c.x - 128, (int)c.y - 128, (int)c.z - 128, 0);
}
