/* One step of a GRU or an LSTM, with the product and the gates in one loop.
 * nbs/08_engines/03_cells.ipynb explains the layout, and compiles this file on first use. */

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
enum { BLOCK = 48 }; /* rows that use one vector's weights while those are in the fastest cache */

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

INLINE long vectors_in(const Step *s) { return (s->units + LANES - 1) / LANES; }

/* Write vector j of a row's new state. The last vector may be only partly used. */
INLINE void store(const Step *s, long row, long j, vec state) {
    float *out = s->out + row * s->units + j * LANES;
    if (j < s->units / LANES) *(vec *)out = state;
    else for (long k = 0; k < s->units % LANES; k++) out[k] = state[k];
}

/* Add the products of `count` inputs of each row with their weights. The shorter of the two sides stays in
 * registers while the longer streams past, which leaves just enough registers for the sums. */
INLINE void add_products(vec sum[][LSTM_GATES], const vec *w, const float *inputs, long stride, long count,
                         const int gates, const int rows) {
    _Pragma("GCC unroll 2") for (long k = 0; k < count; k++, w += gates) {
        if (gates < rows) EACH(r, rows) EACH(g, gates) sum[r][g] += w[g] * inputs[r * stride + k];
        else EACH(g, gates) EACH(r, rows) sum[r][g] += w[g] * inputs[r * stride + k];
    }
}

/* Compute vector j of the new state, for `rows` rows from `first`. */
INLINE void tile(const Step *s, long first, long j, const int gates, const int rows) {
    const long units = s->units;
    const long features = s->features;
    const long vectors = vectors_in(s);
    const long width = vectors * LANES;
    const float *x = s->x + first * features;
    const float *h = s->h + first * width;
    const vec *w = s->weights + j * (2 + features + units) * gates;

    /* The bias and the input. */
    vec sum[MOST_ROWS][LSTM_GATES];
    EACH(r, rows) EACH(g, gates) sum[r][g] = w[g];
    add_products(sum, w + gates, x, features, features, gates, rows);
    w += (1 + features) * gates;

    /* A GRU keeps the input's part of its third gate apart from the state's, which has a bias of its own. */
    vec fresh[MOST_ROWS];
    if (gates == GRU_GATES) EACH(r, rows) {
        fresh[r] = sum[r][2];
        sum[r][2] = w[2];
    }
    w += gates;

    /* The state. */
    if (s->shared) EACH(r, rows) {
        const vec *shared = s->shared + ((int)(first + r) / (int)s->repeat * vectors + j) * gates;
        EACH(g, gates) sum[r][g] += shared[g];
    } else add_products(sum, w, h, width, units, gates, rows);

    /* The gates. To divide by one_plus_exp2 is to multiply by a sigmoid. */
    vec first_gate[MOST_ROWS], second_gate[MOST_ROWS];
    EACH(r, rows) first_gate[r] = one_plus_exp2(sum[r][0]);
    EACH(r, rows) second_gate[r] = one_plus_exp2(sum[r][1]);
    EACH(r, rows) {
        if (gates == GRU_GATES) {
            const vec old = ((const vec *)(h + r * width))[j];
            const vec candidate = scaled_tanh(fresh[r] + sum[r][2] / first_gate[r]);
            store(s, first + r, j, candidate + (old - candidate) / second_gate[r]);
        } else {
            vec *c = (vec *)(s->c + (first + r) * width) + j;
            *c = *c / second_gate[r] + scaled_tanh(sum[r][2]) / first_gate[r];
            store(s, first + r, j, scaled_tanh(*c * -2.88539008f) / one_plus_exp2(sum[r][3]));
        }
    }
}

/* Advance the rows from `first` to `stop`: whole tiles, then the rows that are left, one by one. */
INLINE void block(const Step *s, long first, long stop, const int gates) {
    const long vectors = vectors_in(s);
    for (long j = 0; j < vectors; j++) {
        long row = first;
        for (; row + SUMS / gates <= stop; row += SUMS / gates) tile(s, row, j, gates, SUMS / gates);
        for (; row < stop; row++) tile(s, row, j, gates, 1);
    }
    for (long row = first; row < stop; row++)
        __builtin_memcpy(s->h + row * vectors * LANES, s->out + row * s->units, s->units * sizeof(float));
}

#define CELL(name, gates)                                                                      \
    void name(const Step *given, int threads) {                                                \
        const Step s = *given;                                                                 \
        _Pragma("omp parallel for schedule(dynamic) num_threads(threads) if (s.rows > BLOCK)") \
        for (long first = 0; first < s.rows; first += BLOCK)                                   \
            block(&s, first, first + BLOCK < s.rows ? first + BLOCK : s.rows, gates);          \
    }
CELL(gru, GRU_GATES)
CELL(lstm, LSTM_GATES)
