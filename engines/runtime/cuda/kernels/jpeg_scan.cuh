// Finds every 8 x 8 block in a JPEG's scan, with all the threads of a block at once.
#pragma once
#include "jpeg_header.cuh"
#include "sums.cuh"

constexpr int FIRST_RESTART = 0xD0;
// A thread's share of the bits is a multiple of this, and so of the 32 or 12 bits in which a flat 4:2:0 area repeats.
constexpr int SHARE_STEP = 96, MIN_SHARE = 3 * SHARE_STEP;
constexpr long long MOST_BITS_OF_A_BLOCK = 27 + 63 * 26;
// A thread gives up once it has walked its share this often, and this many bits in all.
constexpr int PATIENT_WALKS = 8, PATIENT_BITS = 2 << 20;

// The scan without its stuffing and markers, in words that have their first bit highest.
__device__ unsigned* words_of(const Job& job) { return (unsigned*)job.room + job.units; }

// The 16 bytes at `at`, a multiple of 16. Those from `size` on are 0, and are not read.
__device__ uint4 load_within(const uint4* source, int at, int size) {
    if (at + 16 <= size) return source[at / 16];
    unsigned words[4] = {};
#pragma unroll
    for (int index = 0; index < 16; ++index) {
        if (at + index < size) words[index / 4] |= ((const unsigned char*)source)[at + index] << index % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
}

// Copies the scan to `words`, less each byte that follows 0xFF: a stuffed zero, or a marker. `ends` gets the bytes
// copied up to each interval's marker. False if a marker is missing or out of turn.
__device__ bool fetch_scan(const Job& job, int scan, int intervals, int* ends, unsigned* words) {
    __shared__ unsigned char last_bytes[THREADS];
    __shared__ int tile_total;
    const int me = threadIdx.x, skipped = (size_t)(job.file + scan) % 16, size = skipped + job.bytes - scan;
    const uint4* source = (const uint4*)(job.file + scan - skipped);
    const auto load = [&](int at) { return load_within(source, at, size); };
    int copied = 0, markers = 0;
    bool in_turn = true, carried = false;
    uint4 ahead = load(16 * me);
    for (int at = 16 * me; at - 16 * me < size && markers < intervals; at += 16 * THREADS) {
        const unsigned mine[4] = {ahead.x, ahead.y, ahead.z, ahead.w};
        const auto byte = [&](int index) -> int { return mine[index / 4] >> index % 4 * 8 & 255; };
        ahead = load(at + 16 * THREADS);
        last_bytes[me] = byte(15);
        __syncthreads();
        bool after_ff = me ? last_bytes[me - 1] == 0xFF : carried;
        carried = last_bytes[THREADS - 1] == 0xFF;

        unsigned kept = 0, marks = 0;
#pragma unroll
        for (int index = 0; index < 16; ++index) {
            const bool inside = at + index >= skipped && at + index < size, escaped = after_ff && at + index > skipped;
            kept |= (inside && !escaped) << index, marks |= (inside && escaped && byte(index)) << index;
            after_ff = byte(index) == 0xFF;
        }
        const int counts = __popc(kept) | __popc(marks) << 16, before = running_sum(counts) - counts;
        if (me == THREADS - 1) tile_total = before + counts;
        int to = copied + (before & 0xffff), marker = markers + (before >> 16);
#pragma unroll
        for (int index = 0; index < 16; ++index) {
            if (kept >> index & 1) ((unsigned char*)words)[to++ ^ 3] = byte(index);
            if (marks >> index & 1 && marker < intervals) {
                in_turn &= marker == intervals - 1 || byte(index) == FIRST_RESTART + marker % 8;
                ends[marker++] = to;
            }
        }
        __syncthreads();
        copied += tile_total & 0xffff, markers += tile_total >> 16;
    }
    return __syncthreads_and(in_turn && markers >= intervals);
}

// One thread's stretch of a restart interval.
struct Part {
    Place entry;
    int stop;
    int blocks_before;  // Those that the interval's earlier parts finish.
    Walk walked;
};

// Shares the bits from `begin` to `end` among `parts` neighbouring threads.
//
// Only part 0 knows where its first code starts. The others guess, and walk again from where their neighbour came out
// until no start moves. In a photo that takes few rounds, since a decoder that starts wrong soon falls into step. In a
// flat area it never does, so a part that begins with the same bits as the first unsettled one borrows its start.
__device__ Part settle(const Coding& coding, const unsigned* words, int begin, int end, int part, int parts) {
    __shared__ Walk walks[THREADS];
    __shared__ int first_moved[THREADS];
    const int me = threadIdx.x, share = max(((end - begin) / parts / SHARE_STEP + 1) * SHARE_STEP, MIN_SHARE);
    const int start = begin + part * share, stop = min(start + share, end);
    Place entry = {start, 0, (short)coding.choices};
    int patience = max(PATIENT_BITS / share, PATIENT_WALKS);
    bool moved = start < end;
    walks[me] = {entry, 0, false};
    do {
        if (moved) {
            const Walk given_up = {walks[me].exit, 0, true};
            walks[me] = patience-- > 0 ? walk(coding, words, entry, stop, end, [](int, int) {}) : given_up;
        }
        first_moved[me] = THREADS;
        __syncthreads();
        const bool follows = part > 0 && start < end;
        Place better = follows ? walks[me - 1].exit : entry;
        if (!(better == entry)) atomicMin(&first_moved[me - part], me);
        __syncthreads();
        const int lender = first_moved[me - part], distance = max(me - lender, 0) * share;
        if (follows && lender < me && words[start / 32] == words[(start - distance) / 32]) {
            better = walks[lender - 1].exit;
            better.bit += distance;
        }
        moved = !(better == entry), entry = better;
    } while (__syncthreads_or(moved));

    __shared__ int blocks_before[THREADS];
    const Walk walked = walks[me];
    blocks_before[me] = running_sum(walked.blocks) - walked.blocks;
    __syncthreads();
    return {entry, stop, blocks_before[me] - blocks_before[me - part], walked};
}

// Whether the scan holds all its blocks. If so, `starts`, unless it is null, gets the bit at which each begins.
__device__ bool find_blocks(const Job& job, const Header& header, const Coding& coding, int* starts) {
    const int me = threadIdx.x, interval = header.interval, intervals = (job.units + interval - 1) / interval;
    int* ends = job.room;
    unsigned* words = words_of(job);
    if (!fetch_scan(job, header.scan, intervals, ends, words)) return false;

    const int at_once = min(intervals, THREADS), parts = THREADS / at_once, part = me % parts;
    bool whole = true;
    for (int first = 0; first < intervals; first += at_once) {
        const int mine = first + me / parts;
        const bool busy = mine < intervals;
        const int needed = busy ? min(interval, job.units - mine * interval) * unit_blocks(job) : 0;
        // Cameras pad their frames, so there may be more bits and more blocks than are needed.
        const long long begin = busy && mine ? 8 * ends[mine - 1] : 0, padded_end = busy ? 8 * (ends[mine] - 1) : 0;
        const int end = min(padded_end, begin + needed * MOST_BITS_OF_A_BLOCK);
        const Part own = settle(coding, words, begin, end, part, parts);
        const bool is_last = own.walked.faulty || part == parts - 1;
        whole &= !is_last || own.blocks_before + own.walked.blocks >= needed;
        if (starts && whole && own.blocks_before < needed && own.entry.bit < own.stop) {
            int* own_starts = starts + mine * interval * unit_blocks(job) + own.blocks_before;
            walk(coding, words, own.entry, own.stop, end, [&](int block, int bit) {
                if (own.blocks_before + block < needed) own_starts[block] = bit;
            });
        }
    }
    return __syncthreads_and(whole);
}
