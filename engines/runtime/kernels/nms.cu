// Filter, sort and suppress, with each image's own options. Mirrors detection/nms.py, and keeps exactly its boxes.
// The host defines MAX_DETECTIONS, MAX_CANDIDATES and CAPACITY, besides what head.cuh needs.
#include "select.cuh"

// Per image, on the device. `found` is 0 between batches.
struct Scratch {
    Key keys[CAPACITY];
    // One tile more than can be returned: a box past max_det tells that the list was cut.
    float4 kept_boxes[MAX_DETECTIONS + 32];
    Key kept_keys[MAX_DETECTIONS + 32];
    int found, unused[3];
};

// Per image, in host memory, so that only the rows written cross the bus.
struct Answer {
    int count, truncated;
    float rows[MAX_DETECTIONS][6];
};

// One thread per cell lists the candidates. A warp reserves room for all of its own with one atomic.
extern "C" __global__ void filter(const Level* __restrict__ levels, const Request* __restrict__ requests,
                                  Scratch* scratches) {
    const int image = blockIdx.y, cell = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32;
    const Request& request = requests[image];
    if (request.max_det == 0) return;  // a place in the batch that holds no picture
    Scratch& scratch = scratches[image];

    int count = 0;
    Key only = 0;
    if (cell < CELLS) for_each_candidate(levels, request, image, cell, [&](Key key) { ++count, only = key; });
    if (!__any_sync(WARP, count)) return;

    int through = count;
    for (int step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_up_sync(WARP, through, step);
        if (lane >= step) through += earlier;
    }
    int at = lane == 31 ? atomicAdd(&scratch.found, through) : 0;
    at = __shfl_sync(WARP, at, 31) + through - count;
    if (at + count > CAPACITY) return;  // `suppress` sees that, and lists the best candidates itself
    if (count == 1) scratch.keys[at] = only;
    if (count > 1) for_each_candidate(levels, request, image, cell, [&](Key key) { scratch.keys[at++] = key; });
}

__device__ __forceinline__ bool overlaps(float4 a, float4 b, float iou) {
    const float width = fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0.f);
    const float height = fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0.f);
    const float shared = width * height;
    return shared > iou * ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared);
}

// Takes `count` sorted candidates, one per thread, appends the survivors to the `kept` so far, and returns the new
// total. Each warp is a tile: it knows as bitmasks who suppresses whom inside it, and settles that in its turn.
__device__ __forceinline__ int keep_survivors(const Request& request, Scratch& scratch, Key key, float4 box, int count,
                                              int kept) {
    __shared__ int kept_after[THREADS / 32];
    const int lane = threadIdx.x % 32, tile = threadIdx.x / 32, tiles = (count + 31) / 32;
    const bool agnostic = request.agnostic;
    const float iou = request.iou;
    const int my_class = class_of(key), max_det = request.max_det;
    bool alive = threadIdx.x < count;

    unsigned suppresses = 0;
    if (!NMS_FREE && tile < tiles) {
        for (int other = 1; other < 32; ++other) {
            const float4 theirs = make_float4(__shfl_sync(WARP, box.x, other), __shfl_sync(WARP, box.y, other),
                                              __shfl_sync(WARP, box.z, other), __shfl_sync(WARP, box.w, other));
            const int their_class = __shfl_sync(WARP, my_class, other);
            if (other > lane && (agnostic || their_class == my_class) && overlaps(box, theirs, iou)) {
                suppresses |= 1u << other;
            }
        }
    }

    for (int turn = 0, compared = 0; turn < tiles && kept <= max_det; ++turn) {
        for (; !NMS_FREE && alive && tile >= turn && compared < kept; ++compared) {
            const bool rivals = agnostic || class_of(scratch.kept_keys[compared]) == my_class;
            alive = !(rivals && overlaps(scratch.kept_boxes[compared], box, iou));
        }
        if (tile == turn) {
            unsigned survivors = __ballot_sync(WARP, alive);
            for (int other = 0; other < 31; ++other) {
                const unsigned theirs = __shfl_sync(WARP, suppresses, other);
                if (survivors >> other & 1) survivors &= ~theirs;
            }
            if (survivors >> lane & 1) {
                const int place = kept + __popc(survivors & ((1u << lane) - 1));
                scratch.kept_boxes[place] = box, scratch.kept_keys[place] = key;
            }
            if (lane == 0) kept_after[turn] = kept + __popc(survivors);
        }
        __syncthreads();
        kept = kept_after[turn];
    }
    return kept;
}

// One block per image. It takes the candidates up to 1,024 at a time, best first, and stops once max_det are kept,
// so most of a long list is never sorted and its boxes are never decoded.
extern "C" __global__ void __launch_bounds__(THREADS)
    suppress(const Level* __restrict__ levels, const Request* __restrict__ requests, Scratch* scratches,
             Answer* answers) {
    __shared__ Key chunk[THREADS];
    const int image = blockIdx.x;
    const Request& request = requests[image];
    Scratch& scratch = scratches[image];
    const int found = scratch.found;
    const Key lowest = (Key)__float_as_uint(fabsf(request.conf)) << 32;
    Key high = (Key)0x7f800001 << 32;  // above an infinite score

    int listed = found;
    if (found > CAPACITY) {
        const auto from_outputs = [&](auto visit) {
            for (int cell = threadIdx.x; cell < CELLS; cell += THREADS) {
                for_each_candidate(levels, request, image, cell, visit);
            }
        };
        const Key bound = select_bound(from_outputs, lowest, high, MAX_CANDIDATES, CAPACITY);
        listed = gather(from_outputs, bound, high, scratch.keys);
    }
    const auto from_list = [&](auto visit) {
        for (int index = threadIdx.x; index < listed; index += THREADS) visit(scratch.keys[index]);
    };

    int kept = 0;
    for (int done = 0; done < min(listed, MAX_CANDIDATES) && kept <= request.max_det;) {
        const Key low = listed - done > THREADS ? select_bound(from_list, lowest, high, THREADS / 2, THREADS) : lowest;
        const int gathered = gather(from_list, low, high, chunk), count = min(gathered, MAX_CANDIDATES - done);
        const Key key = sort(chunk, gathered);
        const float4 box = threadIdx.x < count ? decode_box(levels, image, cell_of(key)) : make_float4(0, 0, 0, 0);
        kept = keep_survivors(request, scratch, key, box, count, kept);
        done += gathered, high = low;
    }

    Answer& answer = answers[image];
    const int count = min(kept, request.max_det);
    for (int index = threadIdx.x; index < 6 * count; index += THREADS) {
        const int row = index / 6, column = index % 6;
        float value;
        if (column < 4) {
            const bool vertical = column & 1;
            value = ((const float*)&scratch.kept_boxes[row])[column] - (vertical ? request.top : request.left);
            value *= vertical ? request.scale_y : request.scale_x;
            value = fminf(fmaxf(value, 0.f), vertical ? request.photo_height : request.photo_width);
        } else {
            value = column == 4 ? score_of(scratch.kept_keys[row]) : class_of(scratch.kept_keys[row]);
        }
        answer.rows[row][column] = value;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        answer.count = count, answer.truncated = kept > count || found > MAX_CANDIDATES;
        scratch.found = 0;
    }
}
