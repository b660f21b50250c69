/* Attention within each example of a packed batch, computed in fp32. fused.py calls it.

A task is one head of one example. It takes the queries a block at a time, whose scores never
leave the cache. No two tasks write to one place, so the result is the same on any threads. */

#include "vectors.h"

/* A product holds ROWS by COLUMNS sums in registers. */
enum { ROWS = LANES / 2, COLUMNS = 2 * LANES, BLOCK = 128 };

/* Field for field as in fused.py. */
typedef struct {
    Tensor q, k, v, upstream;   /* [tokens, heads, width] */
    Tensor out, grad_k, grad_v; /* with the heads of q. Going backward, out is q's gradient. */
    float *scratch, *strip;     /* without a strip there is no dropout */
    int32_t *query_bounds, *key_bounds;
    int64_t *starts; /* of each example's mask in the strip */
    long examples, longest, heads, key_heads, width, causal, window, places, round_to, threads;
    float scale, keep_scale;
} Call;

typedef struct {
    long from, to;
} Span;

/* Floats from one row of scores to the next. A power of two would crowd the cache's sets. */
static long pitch_of(long length) { return up(length, COLUMNS) + LANES; }

/* Floats of scratch for each thread. It starts finite, so leftovers in a tile's rim do no harm. */
long room(const Call *call) {
    long wide = up(call->width, COLUMNS), pitch = pitch_of(call->longest);
    return 5 * pitch * wide + 2 * BLOCK * pitch + 3 * BLOCK * wide;
}

/* c = a @ b, or += if `adds`, in whole tiles. a[i, n] lies at i * a_row + n * a_step. */
INLINE void product(float *c, long c_row, const float *a, long a_row, long a_step, const float *b,
                    long b_row, long rows, long columns, long depth, int adds) {
    for (long j = 0; j < columns; j += COLUMNS)
        for (long i = 0; i < rows; i += ROWS) {
            floats sums[ROWS][2] = {0};
            for (long n = 0; n < depth; n++) {
                floats left = AT(b + n * b_row + j), right = AT(b + n * b_row + j + LANES);
                UNROLLED for (long r = 0; r < ROWS; r++) {
                    float x = a[(i + r) * a_row + n * a_step];
                    sums[r][0] += x * left;
                    sums[r][1] += x * right;
                }
            }
            UNROLLED for (long n = 0; n < 2 * ROWS; n++) {
                float *place = c + (i + n / 2) * c_row + j + n % 2 * LANES;
                if (adds) sums[n / 2][n % 2] += AT(place);
                AT(place) = sums[n / 2][n % 2];
            }
        }
}

/* Rows of one head, between a tensor and the scratch. */
static void fetch(float *to, long to_row, Tensor from, long at, long from_row, long rows,
                  long width, float factor) {
    for (long i = 0; i < rows; i++, to += to_row, at += from_row)
        for (long d = 0; d < width; d += LANES) AT(to + d) = load(from, at + d, width - d) * factor;
}

static void deliver(Tensor to, long at, long to_row, const float *from, long from_row, long rows,
                    long width, float factor) {
    for (long i = 0; i < rows; i++, at += to_row, from += from_row)
        for (long d = 0; d < width; d += LANES) store(to, at + d, width - d, AT(from + d) * factor);
}

/* In whole squares, by riffling their rows together. */
static void transpose(float *to, long to_row, const float *from, long from_row, long rows,
                      long width) {
    const ints lower = LANE / 2 + LANE % 2 * LANES, upper = lower + LANES / 2;
    for (long i = 0; i < rows; i += LANES)
        for (long d = 0; d < width; d += LANES) {
            floats square[LANES], next[LANES];
            UNROLLED for (int n = 0; n < LANES; n++) square[n] = AT(from + (i + n) * from_row + d);
            UNROLLED for (int round = 0; round < ROUNDS; round++) {
                UNROLLED for (int n = 0; n < LANES; n++) {
                    floats a = square[n / 2], b = square[(n + LANES) / 2];
                    next[n] = __builtin_shuffle(a, b, n % 2 ? upper : lower);
                }
                UNROLLED for (int n = 0; n < LANES; n++) square[n] = next[n];
            }
            UNROLLED for (int n = 0; n < LANES; n++) AT(to + (d + n) * to_row + i) = square[n];
        }
}

/* Turns a row's scores into weights, which are 0 beyond the keys that it sees. */
static void softmax(float *row, Span keys, Span seen) {
    floats hidden = (floats){0} - INFINITY, high = hidden, sums = {0};
    for (long j = keys.from; j < seen.from; j += LANES)
        AT(row + j) = where(LANE < (int)(seen.from - j), hidden, AT(row + j));
    for (long j = seen.to / LANES * LANES; j < keys.to; j += LANES)
        AT(row + j) = where(LANE >= (int)(seen.to - j), hidden, AT(row + j));
    for (long j = keys.from; j < keys.to; j += LANES) high = MAX(high, AT(row + j));
    high = highest(high);
    for (long j = keys.from; j < keys.to; j += LANES)
        sums += AT(row + j) = exponential(AT(row + j) - high);
    floats share = 1 / total(sums);
    for (long j = keys.from; j < keys.to; j += LANES) AT(row + j) *= share;
}

/* From the dropped weights' gradient to the scores'. */
static void softmax_backward(float *slopes, const float *weights, const float *mask, Span keys) {
    floats sums = {0};
    for (long j = keys.from; j < keys.to; j += LANES) {
        if (mask) AT(slopes + j) *= AT(mask + j);
        sums += AT(slopes + j) * AT(weights + j);
    }
    floats along = total(sums);
    for (long j = keys.from; j < keys.to; j += LANES)
        AT(slopes + j) = (AT(slopes + j) - along) * AT(weights + j);
}

static Span seen_from(const Call *call, long place, long length) {
    long reach = call->window ? call->window : length;
    return (Span){place - least(place, reach - 1),
                  call->causal ? place + 1 : least(length, place + reach)};
}

static void task(const Call *call, long example, long head, float *scratch) {
    long width = call->width, q_row = call->heads * width, k_row = call->key_heads * width;
    long first_query = call->query_bounds[example], first_key = call->key_bounds[example];
    long queries = call->query_bounds[example + 1] - first_query;
    long length = call->key_bounds[example + 1] - first_key, side = up(length, call->round_to);
    long wide = up(width, COLUMNS), pitch = pitch_of(length), most = pitch_of(call->longest);
    long sheet = most * wide;
    long key_at = first_key * k_row + head / (call->heads / call->key_heads) * width;
    int backward = call->upstream.address != NULL;

    float *k_turned = scratch, *mixed = k_turned + sheet; /* v, or going backward k */
    float *v_turned = mixed + sheet, *grad_k = v_turned + sheet, *grad_v = grad_k + sheet;
    float *weights = grad_v + sheet, *slopes = weights + BLOCK * most;
    float *q = slopes + BLOCK * most, *upstream = q + BLOCK * wide, *out = upstream + BLOCK * wide;
    if (backward) {
        fetch(mixed, wide, call->v, key_at, k_row, length, width, 1);
        transpose(v_turned, pitch, mixed, wide, length, width);
        memset(grad_k, 0, length * wide * sizeof(float));
        memset(grad_v, 0, length * wide * sizeof(float));
    }
    fetch(mixed, wide, call->k, key_at, k_row, length, width, 1);
    transpose(k_turned, pitch, mixed, wide, length, width);
    if (!backward) fetch(mixed, wide, call->v, key_at, k_row, length, width, 1);

    /* Few rows stay in the nearest cache. Many repay reading keys that fit in none. */
    long block = length * width < 1 << 17 ? BLOCK / 4 : BLOCK;
    for (long first = 0; first < queries; first += block) {
        long rows = least(block, queries - first);
        long at = (first_query + first) * q_row + head * width;
        long from = seen_from(call, first, length).from / COLUMNS * COLUMNS;
        long count = seen_from(call, first + rows - 1, length).to - from;
        Span keys = {from, from + up(count, LANES)};
        fetch(q, wide, call->q, at, q_row, rows, width, call->scale);
        product(weights + from, pitch, q, wide, 1, k_turned + from, pitch, rows, count, width, 0);
        if (backward) {
            fetch(upstream, wide, call->upstream, at, q_row, rows, width, call->keep_scale);
            product(slopes + from, pitch, upstream, wide, 1, v_turned + from, pitch, rows, count,
                    width, 0);
        }
        for (long i = 0; i < rows; i++) {
            float *row = weights + i * pitch, *mask = call->strip;
            long offset = (head * side + first + i) * side;
            if (mask) mask += (call->starts[example] + offset) % call->places;
            softmax(row, keys, seen_from(call, first + i, length));
            if (backward) softmax_backward(slopes + i * pitch, row, mask, keys);
            for (long j = keys.from; mask && j < keys.to; j += LANES) AT(row + j) *= AT(mask + j);
        }
        product(out, wide, (backward ? slopes : weights) + from, pitch, 1, mixed + from * wide,
                wide, rows, wide, count, 0);
        float factor = backward ? call->scale : call->keep_scale;
        deliver(call->out, at, q_row, out, wide, rows, width, factor);
        if (!backward) continue;
        product(grad_k + from * wide, wide, slopes + from, 1, pitch, q, wide, count, wide, rows, 1);
        product(grad_v + from * wide, wide, weights + from, 1, pitch, upstream, wide, count, wide,
                rows, 1);
    }
    if (backward) {
        long at = first_key * q_row + head * width;
        deliver(call->grad_k, at, q_row, grad_k, wide, length, width, 1);
        deliver(call->grad_v, at, q_row, grad_v, wide, length, width, 1);
    }
}

void attend(const Call *call) {
#pragma omp parallel for schedule(dynamic) num_threads(call->threads)
    for (long n = 0; n < call->examples * call->heads; n++)
        task(call, n / call->heads, n % call->heads,
             call->scratch + omp_get_thread_num() * room(call));
}
