/* The arithmetic, on indices that rows.c has checked. Rows are as store/packing.py lays them out.
 * Nothing here needs aligned memory. Build with -ffp-contract=off, or sums differ from NumPy's. */

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "stored rows are little-endian"
#endif

#define HEADER_BYTES 4 /* an fp16 scale and an fp16 bias */
/* Rows and results are seldom in the cache, so they are asked for this far ahead. */
#define ROWS_AHEAD 16
#define BAGS_AHEAD 2
#define PREFETCH_BYTES 512

typedef enum { FP32, FP16, INT8, INT4 } Dtype;

/* Consecutive bags of one table. Bag b has rows[offsets[b] - offsets[0]] and those after it. */
typedef struct {
    Dtype dtype;
    size_t dim, bags, row_bytes, out_stride;
    const size_t *offsets;
    const uint8_t *const *rows;
    const uint8_t *weights; /* one float for each of `rows`, or NULL */
    uint8_t *out;
    bool is_mean, is_half;
} Run;

typedef struct {
    size_t length, row_bytes;
    size_t later_rows; /* of the run, from this bag's first on */
    const uint8_t *const *rows;
    const uint8_t *weights;
    uint8_t *out;
    bool is_mean, is_half;
} Bag;

INLINE void prefetch_row(const uint8_t *row, size_t bytes) {
    if (bytes > PREFETCH_BYTES) bytes = PREFETCH_BYTES;
    for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(row + at);
}

INLINE uint16_t load16(const void *p) { uint16_t v; memcpy(&v, p, 2); return v; }
INLINE uint32_t load32(const void *p) { uint32_t v; memcpy(&v, p, 4); return v; }
INLINE float load_float(const void *p) { float v; memcpy(&v, p, 4); return v; }
INLINE bool half_is_finite(uint16_t half) { return (half & 0x7c00) != 0x7c00; }

INLINE float widen(uint16_t half) {
    uint32_t bits = (uint32_t)(half & 0x7fff) << 13;
    if (!half_is_finite(half)) {
        bits |= 0x7f800000;
    } else if (half & 0x7c00) {
        bits += 112u << 23;
    } else {
        float subnormal = (float)(half & 0x3ff) * 0x1p-24f;
        bits = load32(&subnormal);
    }
    bits |= (uint32_t)(half & 0x8000) << 16;
    return load_float(&bits);
}

/* Rounds to nearest, ties to even. */
INLINE uint16_t narrow(float value) {
    uint32_t bits = load32(&value), sign = (bits >> 16) & 0x8000;
    bits &= 0x7fffffff;
    if (bits >= 143u << 23) return sign | (bits > 0x7f800000 ? 0x7e00 : 0x7c00);
    if (bits < 113u << 23) {
        /* The last place of 0.5 is that of a subnormal half, so the addition does the rounding. */
        float shifted = load_float(&bits) + 0.5f;
        return sign | (load32(&shifted) - (126u << 23));
    }
    return sign | ((bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13);
}

INLINE Bag bag_of(const Run *run, size_t b) {
    size_t first = run->offsets[b] - run->offsets[0];
    size_t length = run->offsets[b + 1] - run->offsets[b];
    size_t later_rows = run->offsets[run->bags] - run->offsets[b];
    return (Bag){length, run->row_bytes, later_rows, run->rows + first,
                 run->weights ? run->weights + 4 * first : NULL,
                 run->out + b * run->out_stride, run->is_mean && length > 1, run->is_half};
}

/* Adding to -0 changes nothing, not even the sign of a zero. */
INLINE float first_sum(Bag bag) { return bag.length ? -0.0f : 0.0f; }

#define PORTABLE_COLUMNS 64

/* Pools at most PORTABLE_COLUMNS columns. False if a half is not finite, as for all that follow. */
static bool portable_columns(Dtype dtype, Bag bag, size_t start, size_t count) {
    float sums[PORTABLE_COLUMNS];
    for (size_t c = 0; c < count; c++) sums[c] = first_sum(bag);
    for (size_t i = 0; i < bag.length; i++) {
        const uint8_t *row = bag.rows[i];
        float weight = bag.weights ? load_float(bag.weights + 4 * i) : 1.0f;
        if (dtype == FP32) {
            for (size_t c = 0; c < count; c++)
                sums[c] += load_float(row + 4 * (start + c)) * weight;
        } else if (dtype == FP16) {
            for (size_t c = 0; c < count; c++)
                sums[c] += widen(load16(row + 2 * (start + c))) * weight;
        } else {
            float scale = widen(load16(row)), bias = widen(load16(row + 2));
            const uint8_t *codes = row + HEADER_BYTES;
            for (size_t c = 0, at = start; c < count; c++, at++) {
                int code = dtype == INT8 ? codes[at] : (codes[at / 2] >> (at % 2 * 4)) & 15;
                sums[c] += ((float)code * scale + bias) * weight;
            }
        }
    }
    if (bag.is_mean)
        for (size_t c = 0; c < count; c++) sums[c] /= (float)bag.length;
    if (!bag.is_half) {
        memcpy(bag.out + 4 * start, sums, 4 * count);
        return true;
    }
    bool finite = true;
    for (size_t c = 0; c < count; c++) {
        uint16_t half = narrow(sums[c]);
        finite &= half_is_finite(half);
        memcpy(bag.out + 2 * (start + c), &half, 2);
    }
    return finite;
}

static bool pool_portable(const Run *run) {
    bool finite = true;
    for (size_t b = 0; b < run->bags; b++) {
        for (size_t start = 0; start < run->dim; start += PORTABLE_COLUMNS) {
            size_t left = run->dim - start;
            size_t count = left < PORTABLE_COLUMNS ? left : PORTABLE_COLUMNS;
            finite &= portable_columns(run->dtype, bag_of(run, b), start, count);
        }
    }
    return finite;
}

static bool halves_are_finite(const uint8_t *halves, size_t count) {
    /* Only an exponent of all ones carries into the top bit. Compilers vectorise this form. */
    uint16_t carried = 0;
    for (size_t i = 0; i < count; i++) carried |= (load16(halves + 2 * i) & 0x7c00) + 0x400;
    return !(carried & 0x8000);
}

/* Tests define SHARDBAG_PORTABLE to run what other processors get. */
#if defined(__x86_64__) && !defined(SHARDBAG_PORTABLE)
#include <cpuid.h>
#include <immintrin.h>

#define HAVE_AVX2
#define AVX2 __attribute__((target("avx2,f16c,fma")))

static bool avx2_is_usable(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

/* Eight values, from the column that `at` points to. */
AVX2 INLINE __m256 avx2_values(Dtype dtype, const uint8_t *at, __m256 scale, __m256 bias) {
    if (dtype == FP32) return _mm256_loadu_ps((const void *)at);
    if (dtype == FP16) return _mm256_cvtph_ps(_mm_loadu_si128((const void *)at));
    __m256i codes;
    if (dtype == INT8) {
        codes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)at));
    } else {
        __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
        codes = _mm256_srlv_epi32(_mm256_set1_epi32((int)load32(at)), shifts);
        codes = _mm256_and_si256(codes, _mm256_set1_epi32(15));
    }
    /* A code times a half is exact in fp32, so fusing changes no bit. */
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(codes), scale, bias);
}

/* Pools 8 * `vectors` columns. Callers pass constants, so that the sums stay in registers. */
AVX2 INLINE void avx2_columns(Dtype dtype, bool is_weighted, int vectors, Bag bag, size_t start,
                              __m128i *exponents) {
    size_t bits = dtype == FP32 ? 32 : dtype == FP16 ? 16 : dtype == INT8 ? 8 : 4;
    size_t skip = (bits <= 8 ? HEADER_BYTES : 0) + start * bits / 8;
    __m256 sums[8];
#pragma GCC unroll 8
    for (int v = 0; v < vectors; v++) sums[v] = _mm256_set1_ps(first_sum(bag));
    for (size_t i = 0; i < bag.length; i++) {
        const uint8_t *row = bag.rows[i];
        if (!start && i + ROWS_AHEAD < bag.later_rows)
            prefetch_row(bag.rows[i + ROWS_AHEAD], bag.row_bytes);
        __m256 scale = _mm256_setzero_ps(), bias = scale, weight = scale;
        if (bits <= 8) {
            __m128 header = _mm_cvtph_ps(_mm_cvtsi32_si128((int)load32(row)));
            scale = _mm256_broadcastss_ps(header);
            bias = _mm256_broadcastss_ps(_mm_movehdup_ps(header));
        }
        if (is_weighted) weight = _mm256_set1_ps(load_float(bag.weights + 4 * i));
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) {
            __m256 values = avx2_values(dtype, row + skip + v * bits, scale, bias);
            sums[v] = _mm256_add_ps(sums[v], is_weighted ? _mm256_mul_ps(values, weight) : values);
        }
    }
#pragma GCC unroll 8
    for (int v = 0; v < vectors; v++) {
        __m256 sum = sums[v];
        if (bag.is_mean) sum = _mm256_div_ps(sum, _mm256_set1_ps((float)bag.length));
        if (bag.is_half) {
            __m128i halves = _mm256_cvtps_ph(sum, _MM_FROUND_TO_NEAREST_INT);
            _mm_storeu_si128((void *)(bag.out + 2 * start + 16 * v), halves);
            *exponents = _mm_max_epi16(*exponents, _mm_and_si128(halves, _mm_set1_epi16(0x7c00)));
        } else {
            _mm256_storeu_ps((void *)(bag.out + 4 * start + 32 * v), sum);
        }
    }
}

AVX2 INLINE bool avx2_bags(Dtype dtype, bool is_weighted, Run run) {
    __m128i exponents = _mm_setzero_si128();
    bool finite = true;
    for (size_t b = 0; b < run.bags; b++) {
        Bag bag = bag_of(&run, b);
        size_t c = 0, dim = run.dim;
        if (b + BAGS_AHEAD < run.bags)
            prefetch_row(bag.out + BAGS_AHEAD * run.out_stride, dim * (run.is_half ? 2 : 4));
        for (; c + 64 <= dim; c += 64) avx2_columns(dtype, is_weighted, 8, bag, c, &exponents);
        for (; c + 32 <= dim; c += 32) avx2_columns(dtype, is_weighted, 4, bag, c, &exponents);
        for (; c + 16 <= dim; c += 16) avx2_columns(dtype, is_weighted, 2, bag, c, &exponents);
        for (; c + 8 <= dim; c += 8) avx2_columns(dtype, is_weighted, 1, bag, c, &exponents);
        if (c == dim) continue;
        /* The last eight overlap those before, unless they would start in the middle of a byte. */
        if (c && !(dtype == INT4 && dim % 2)) {
            avx2_columns(dtype, is_weighted, 1, bag, dim - 8, &exponents);
        } else {
            finite &= portable_columns(dtype, bag, c, dim - c);
        }
    }
    return finite && !_mm_movemask_epi8(_mm_cmpeq_epi16(exponents, _mm_set1_epi16(0x7c00)));
}

AVX2 static bool pool_avx2(const Run *run) {
    switch (run->dtype) {
    case FP32: return run->weights ? avx2_bags(FP32, true, *run) : avx2_bags(FP32, false, *run);
    case FP16: return run->weights ? avx2_bags(FP16, true, *run) : avx2_bags(FP16, false, *run);
    case INT8: return run->weights ? avx2_bags(INT8, true, *run) : avx2_bags(INT8, false, *run);
    default: return run->weights ? avx2_bags(INT4, true, *run) : avx2_bags(INT4, false, *run);
    }
}
#endif
