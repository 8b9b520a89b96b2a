// Steps through a baseline JPEG's Huffman codes, counting 8 x 8 blocks without decoding them (ITU-T T.81, annex F).
#pragma once

constexpr int QUICK_BITS = 10;

// What a code does: its low byte is the bits that it takes with its value, its high byte the coefficients that it passes.
using Step = unsigned short;
constexpr int COEFFICIENTS = 64, NO_SUCH_CODE = 65, END_OF_BLOCK = 192;

struct Table {
    Step quick[1 << QUICK_BITS];  // By the next bits. 0 for a longer code.
    int limits[17];               // Codes up to each length, padded to 16 bits, lie under this.
    int offsets[17];              // From a code of each length to its symbol.
    unsigned char symbols[256];
};

// Two DC tables, then two AC tables, and the order in which the blocks use them.
struct Coding {
    Table tables[4];
    int choices;  // Two bits for each block: its DC table and its AC table.
    int period;   // The blocks after which `choices` repeats.
};

// Fills in `limits` and `offsets` from the number of codes of each length. False if that many cannot exist.
__device__ bool assign_codes(Table& table, const unsigned char* counts) {
    bool possible = true;
    for (int length = 1, code = 0, index = 0; length <= 16; ++length, code *= 2) {
        table.offsets[length] = index - code;
        code += counts[length - 1], index += counts[length - 1];
        table.limits[length] = code << (16 - length);
        possible &= code < 1 << length;
    }
    return possible;
}

// The step of the code that the 16 bits of `window` begin with, or 0 if none has a length in this range.
__device__ __forceinline__ Step look_up(const Table& table, bool ac, int window, int shortest, int longest) {
    for (int length = shortest; length <= longest; ++length) {
        if (window >= table.limits[length]) continue;
        const int symbol = table.symbols[table.offsets[length] + (window >> (16 - length))];
        const int zeros = ac ? symbol >> 4 : 0, size = ac ? symbol & 15 : symbol;
        if (ac && !symbol) return length | END_OF_BLOCK << 8;
        const bool defined = ac ? size <= 10 && (size || zeros == 15) : size <= 11;
        return defined ? (length + size) | (zeros + 1) << 8 : length | NO_SUCH_CODE << 8;
    }
    return 0;
}

// All that a decoder knows between two codes.
struct Place {
    int bit;
    short block, coefficient;

    bool operator==(const Place& other) const {
        return bit == other.bit && block == other.block && coefficient == other.coefficient;
    }
};

struct Walk {
    Place exit;
    int blocks;  // Those finished before the first fault.
    bool faulty;
};

// Takes every code that starts before bit `stop`. The data ends at bit `end`, and is in words with the first bit highest.
__device__ Walk walk(const Coding& coding, const unsigned* words, Place from, int stop, int end) {
    const int choices = coding.choices, period = coding.period;
    int bit = from.bit, block = from.block, coefficient = from.coefficient, blocks = 0;
    bool faulty = false;
    unsigned first = words[bit / 32], second = words[bit / 32 + 1], third = words[bit / 32 + 2];
    while (bit < stop) {
        const unsigned window = __funnelshift_l(second, first, bit);
        const bool ac = coefficient > 0;
        const Table& table = coding.tables[2 * ac + (choices >> (2 * block + ac) & 1)];
        Step step = table.quick[window >> (32 - QUICK_BITS)];
        if (!step) step = look_up(table, ac, window >> 16, QUICK_BITS + 1, 16);
        if (!step) step = 16 | NO_SUCH_CODE << 8;

        const int next = bit + (step & 255);
        if ((next ^ bit) & 32) first = second, second = third, third = words[(next >> 5) + 2];
        bit = next, coefficient += step >> 8;
        if (coefficient >= COEFFICIENTS) {
            faulty |= (coefficient > COEFFICIENTS && coefficient < END_OF_BLOCK) || bit > end;
            blocks += !faulty;
            coefficient = 0, block = block + 1 == period ? 0 : block + 1;
        }
    }
    return {{bit, (short)block, (short)coefficient}, blocks, faulty};
}
