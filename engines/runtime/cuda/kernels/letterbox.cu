// Decoded pictures to an engine's input, in one pass: colour conversion, EXIF orientation, bilinear scaling, padding.
// Mirrors detection/image/letterbox.py. A block makes a patch of the input; blockIdx.z is the picture.
#include "half.cuh"

constexpr int BLOCK = 16, PATCH_ROWS = 64;  // As in letterbox.py. A block is square, and its patch as wide as it.
constexpr int MOST_CONVERTED = 2560;        // Enough for a patch of a picture that shrinks by up to 1.5.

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

// The two source pixels around a scaled pixel's centre, on one axis.
struct Taps {
    int first, second;
    float weight;

    __device__ Taps(int position, int scaled_size, int source_size) {
        const float centre = fmaf(position + 0.5f, (float)source_size / scaled_size, -0.5f);
        const float clamped = fminf(fmaxf(centre, 0.f), source_size - 1.f);
        first = clamped, second = min(first + 1, source_size - 1), weight = clamped - first;
    }
};

// The part of a picture that one block shows. Scaling reads each source pixel several times unless it shrinks a lot, so
// the block converts those once, into shared memory.
struct Patch {
    const Job job;
    const int width, height;
    const bool scaled;
    uchar4* converted = nullptr;
    int left, top, columns;

    // All threads of the block call this, with the patch's corner in the model's input.
    __device__ Patch(const Job& job, int x, int y)
        : job(job), width(job.window_right - job.window_left), height(job.window_bottom - job.window_top),
          scaled(width != job.width || height != job.height) {
        __shared__ uchar4 pixels[MOST_CONVERTED];
        x -= job.left, y -= job.top;
        if (!scaled || x + BLOCK <= 0 || y + PATCH_ROWS <= 0 || x >= job.width || y >= job.height) return;
        left = across(x).first, top = down(y).first, columns = across(x + BLOCK - 1).second + 1 - left;
        const int rows = down(y + PATCH_ROWS - 1).second + 1 - top;
        if (rows * columns > MOST_CONVERTED) return;
        for (int row = threadIdx.y; row < rows; row += BLOCK) {
            for (int column = threadIdx.x; column < columns; column += BLOCK) {
                const float3 c = colour_at(job, left + column, top + row);
                pixels[row * columns + column] = make_uchar4(c.x, c.y, c.z, 0);
            }
        }
        __syncthreads();
        converted = pixels;
    }

    __device__ Taps across(int x) const { return Taps(x, job.width, width); }
    __device__ Taps down(int y) const { return Taps(y, job.height, height); }

    __device__ float3 tap(int x, int y) const {
        if (!converted) return colour_at(job, x, y);
        const uchar4 c = converted[(y - top) * columns + x - left];
        return make_float3(c.x, c.y, c.z);
    }

    // Grey levels, 0 to 255 in the model's channel order, at (x, y) of its input.
    __device__ float3 levels(const Canvas& canvas, int x, int y) const {
        x -= job.left, y -= job.top;
        const bool padding = x < 0 || y < 0 || x >= job.width || y >= job.height;
        if (padding) return make_float3(canvas.grey, canvas.grey, canvas.grey);
        float3 c;
        if (scaled) {
            const Taps u = across(x), v = down(y);
            c = mix(mix(tap(u.first, v.first), tap(u.second, v.first), u.weight),
                    mix(tap(u.first, v.second), tap(u.second, v.second), u.weight), v.weight);
            c = make_float3(rintf(c.x), rintf(c.y), rintf(c.z));
        } else {
            c = colour_at(job, x, y);
        }
        return canvas.bgr ? make_float3(c.z, c.y, c.x) : c;
    }
};

// Calls `write(x, y, levels)` for this thread's pixels of the input, which has a black border of this width.
template <typename Write>
__device__ void for_each_pixel(const Job* __restrict__ jobs, const Canvas& canvas, int border, Write write) {
    const int left = blockIdx.x * BLOCK - border, top = blockIdx.y * PATCH_ROWS - border, x = left + threadIdx.x;
    const Patch patch(jobs[blockIdx.z], left, top);
    if (x >= canvas.width + border) return;
    for (int y = top + threadIdx.y; y < min(top + PATCH_ROWS, canvas.height + border); y += BLOCK) {
        const bool black = x < 0 || y < 0 || x >= canvas.width || y >= canvas.height;
        write(x + border, y + border, black ? make_float3(0, 0, 0) : patch.levels(canvas, x, y));
    }
}

__device__ __forceinline__ void store(float* to, float value) { *to = value; }
__device__ __forceinline__ void store(Half* to, float value) { *to = to_half(value); }

template <typename T>
__device__ void write_planar(const Job* __restrict__ jobs, const Canvas& canvas, T* __restrict__ input) {
    const size_t plane = (size_t)canvas.width * canvas.height;
    for_each_pixel(jobs, canvas, 0, [&](int x, int y, float3 c) {
        T* to = input + blockIdx.z * 3 * plane + y * canvas.width + x;
        store(to, c.x * canvas.scale);
        store(to + plane, c.y * canvas.scale);
        store(to + 2 * plane, c.z * canvas.scale);
    });
}

// The tiled input of engines/graph/stem.py: a black border of 2 pixels, then each 4 x 4 tile as 64 channels in the
// order row, column, colour, with a fourth colour that no weight reads. Calls `write(tiles, tile, pixel, levels)`.
template <typename Write>
__device__ void for_each_tiled_pixel(const Job* __restrict__ jobs, const Canvas& canvas, Write write) {
    const int across = canvas.width / 4 + 1, tiles = across * (canvas.height / 4 + 1);
    for_each_pixel(jobs, canvas, 2, [&](unsigned x, unsigned y, float3 c) {
        write(tiles, y / 4 * across + x / 4, y % 4 * 4 + x % 4, c);
    });
}

#define LETTERBOX(name, Element)                                                                                   \
    extern "C" __global__ void name(const Job* __restrict__ jobs, Element* __restrict__ input, int width, int height, \
                                    int bgr, float grey, float scale)

LETTERBOX(planar_fp32, float) { write_planar(jobs, {width, height, bgr, grey, scale}, input); }

LETTERBOX(planar_fp16, Half) { write_planar(jobs, {width, height, bgr, grey, scale}, input); }

// TensorRT's HWC8 layout.
LETTERBOX(tiled_fp16, ushort4) {
    for_each_tiled_pixel(jobs, {width, height, bgr, grey, scale}, [&](size_t tiles, int tile, int pixel, float3 c) {
        input[(blockIdx.z * tiles + tile) * 16 + pixel] =
            make_ushort4(to_half(c.x * scale), to_half(c.y * scale), to_half(c.z * scale), 0);
    });
}

// TensorRT's CHW32 layout. A grey level less 128 is an INT8 value exactly, so nothing is rounded.
LETTERBOX(tiled_int8, char4) {
    for_each_tiled_pixel(jobs, {width, height, bgr, grey, scale}, [&](size_t tiles, int tile, int pixel, float3 c) {
        input[((blockIdx.z * 2 + pixel / 8) * tiles + tile) * 8 + pixel % 8] =
            make_char4((int)c.x - 128, (int)c.y - 128, (int)c.z - 128, 0);
    });
}
