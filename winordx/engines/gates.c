/* One step of a GRU or an LSTM, with the product and the gates in one loop.
 * nbs/07_engines/06_kernels.ipynb explains the layout, and compiles this file on first use. */

/* LANES units fill a vector register, and SUMS vectors of sums stay in registers. */
#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, SUMS = 24 };
#else
enum { LANES = 4, SUMS = 12 };
#endif
enum { GRU_GATES = 3, LSTM_GATES = 4, MOST_ROWS = SUMS / GRU_GATES };

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int ivec __attribute__((vector_size(4 * LANES), aligned(4)));
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, n) _Pragma("GCC unroll 8") for (int i = 0; i < (n); i++)

typedef struct {
    long rows, units, features, repeat;
    const float *x;     /* (rows, features) */
    const vec *weights; /* (vectors, inputs, gates) */
    const vec *shared;  /* the state's product, (rows / repeat, vectors, gates), or null */
    float *h, *c;       /* (rows, vectors * LANES) */
    float *out;         /* (rows, units) */
} Step;

int lanes(void) { return LANES; }

/* 1 + 2^v: a shift for the whole part of v, and a polynomial for the rest. */
INLINE vec one_plus_exp2(vec v) {
    const ivec is_far = (vec)((ivec)v & 0x7fffffff) > 60.f;
    const ivec signed_60 = ((ivec)v & ~0x7fffffff) | 0x42700000;
    v = (vec)((is_far & signed_60) | (~is_far & (ivec)v));

    const vec rounded = v + 12582912.f; /* adding 1.5 * 2^23 leaves the whole part in the lowest bits */
    const vec f = v - (rounded - 12582912.f);
    const vec power = (((((1.5353362e-4f * f + 1.3398874e-3f) * f + 9.6184374e-3f) * f + 5.5503325e-2f) * f
                        + .24022648f) * f + .69314720f) * f + 1.f;
    return power * (vec)(((ivec)rounded + 127) << 23) + 1.f;
}

/* tanh(u), for v = -2 u log2(e). */
INLINE vec scaled_tanh(vec v) { return 2.f / one_plus_exp2(v) - 1.f; }

/* Write a tile's new states, both for the next step and for the caller. */
INLINE void store(const Step *s, long first, const int rows, long vectors, vec next[][vectors]) {
    for (int r = 0; r < rows; r++) {
        vec *h = (vec *)s->h + (first + r) * vectors;
        float *out = s->out + (first + r) * s->units;
        for (long j = 0; j < vectors; j++) {
            h[j] = next[r][j];
            if (j < s->units / LANES) ((vec *)out)[j] = next[r][j];
            else for (long k = 0; k < s->units % LANES; k++) out[j * LANES + k] = next[r][j][k];
        }
    }
}

/* Advance `rows` rows from `first`, one vector of units at a time. */
INLINE void tile(const Step *s, long first, const int gates, const int rows) {
    const long units = s->units;
    const long features = s->features;
    const long vectors = (units + LANES - 1) / LANES;
    const long width = vectors * LANES;
    const float *x = s->x + first * features;
    const float *h = s->h + first * width;
    const vec *w = s->weights;
    vec next[MOST_ROWS][vectors];

    for (long j = 0; j < vectors; j++) {
        EACH(r, rows) { /* fetch, a little at a time, what this tile writes and the next one reads */
            __builtin_prefetch(s->out + (first + r) * units + j * LANES, 1, 2);
            __builtin_prefetch(h + (rows + r) * width + j * LANES, 1, 2);
        }

        /* The bias and the input. */
        vec sum[MOST_ROWS][LSTM_GATES];
        EACH(r, rows) EACH(g, gates) sum[r][g] = w[g];
        w += gates;
        for (long k = 0; k < features; k++, w += gates)
            EACH(r, rows) EACH(g, gates) sum[r][g] += w[g] * x[r * features + k];

        /* A GRU keeps the input's part of its third gate apart from the state's, which has a bias of its own. */
        vec fresh[MOST_ROWS];
        if (gates == GRU_GATES) EACH(r, rows) {
            fresh[r] = sum[r][2];
            sum[r][2] = w[2];
        }
        w += gates;

        /* The state. */
        if (s->shared) {
            EACH(r, rows) EACH(g, gates) sum[r][g] += s->shared[((first + r) / s->repeat * vectors + j) * gates + g];
            w += gates * units;
        } else for (long k = 0; k < units; k++, w += gates) {
            EACH(g, gates) __builtin_prefetch(w + 8 * gates + g);
            EACH(r, rows) EACH(g, gates) sum[r][g] += w[g] * h[r * width + k];
        }

        /* The gates. To divide by one_plus_exp2 is to multiply by a sigmoid. */
        EACH(r, rows) {
            if (gates == GRU_GATES) {
                const vec old = ((const vec *)(h + r * width))[j];
                const vec candidate = scaled_tanh(fresh[r] + sum[r][2] / one_plus_exp2(sum[r][0]));
                next[r][j] = candidate + (old - candidate) / one_plus_exp2(sum[r][1]);
            } else {
                vec *c = (vec *)(s->c + (first + r) * width) + j;
                *c = *c / one_plus_exp2(sum[r][1]) + scaled_tanh(sum[r][2]) / one_plus_exp2(sum[r][0]);
                next[r][j] = scaled_tanh(*c * -2.88539008f) / one_plus_exp2(sum[r][3]);
            }
        }
    }
    store(s, first, rows, vectors, next);
}

/* Whole tiles in parallel, then the rows that are left, one by one. */
#define CELL(name, gates)                                                                    \
    void name(const Step *s, int threads) {                                                  \
        const long rows = SUMS / gates;                                                      \
        const long tiles = s->rows / rows;                                                   \
        _Pragma("omp parallel for schedule(dynamic, 8) num_threads(threads) if (tiles > 8)") \
        for (long t = 0; t < tiles; t++) tile(s, t * rows, gates, SUMS / gates);             \
        for (long r = tiles * rows; r < s->rows; r++) tile(s, r, gates, 1);                  \
    }
CELL(gru, GRU_GATES)
CELL(lstm, LSTM_GATES)
