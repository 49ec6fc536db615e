/* What Python sees of the extension. cffi reads this file, so it has no includes or macros.
 * Strides count elements; offsets and sizes named `bytes` count bytes. */

enum { MAX_DIMS = 12, MAX_OPERANDS = 16, MAX_CODE = 96, REGISTERS = 24, BLOCK = 512, PANEL = 16 };

enum status { OK, OUT_OF_MEMORY, MISALIGNED, ONEDNN_FAILED };
enum kernel {
    K_ONEDNN, K_COPY, K_MAP, K_REDUCE, K_SOFTMAX, K_NORM, K_PACK, K_GEMM, K_CROSS,
    K_ATTENTION, K_WINDOW, K_WINOGRAD, KERNELS
};
enum type { T_F32, T_BF16, T_BOOL, T_U8, T_I8, T_U16, T_I16, T_I32, T_I64, T_F64 };
enum opcode {
    OP_NONE, OP_FILL, OP_NEGATE, OP_ABS, OP_SQRT, OP_EXP, OP_LOG, OP_TANH, OP_SIGMOID,
    OP_SOFTPLUS, OP_ERF, OP_GELU, OP_GELU_TANH, OP_SILU, OP_RELU, OP_EXPM1, OP_ROUND_BF16,
    OP_ADD, OP_SUBTRACT, OP_MULTIPLY, OP_DIVIDE, OP_MAXIMUM, OP_MINIMUM,
    OP_LESS, OP_LESS_EQUAL, OP_EQUAL, OP_NOT_EQUAL, OP_SELECT,
    /* Two operations on one trip through memory: (a first b) second c, each rounded. */
    OP_ADD_ADD, OP_ADD_SUBTRACT, OP_ADD_MULTIPLY, OP_SUBTRACT_ADD, OP_SUBTRACT_SUBTRACT,
    OP_SUBTRACT_MULTIPLY, OP_SUBTRACT_DIVIDE, OP_MULTIPLY_ADD, OP_MULTIPLY_SUBTRACT,
    OP_MULTIPLY_MULTIPLY, OP_MULTIPLY_DEDUCT /* c - a * b */
};

/* Maps an index in C order to an offset. */
typedef struct {
    int64_t ndim, shape[MAX_DIMS], stride[MAX_DIMS];
} walk;

/* Operands: destination, source. A stack of planes, cut into tiles. */
typedef struct {
    int64_t itemsize, rows, cols, tile_rows, tile_cols, tiles, tiles_per_task;
    int64_t src_row, src_col, dst_row, dst_col;
    walk src_planes, dst_planes;
} copy_params;

typedef struct {
    uint8_t opcode, dst, a, b, c;
    float value;
} instruction;

typedef struct {
    int type, repeats; /* repeats: every block reads the same values */
    walk walk;
} map_input;

/* Operands: destination, then the inputs, which start in the first registers. */
typedef struct {
    int64_t size, block, task_size;
    int inputs, constants, length, result, out_type; /* code starts with `constants` fills */
    const map_input *input;
    instruction code[MAX_CODE];
} map_params;

/* Operands: fp32 (outer, chunks, inner), source (outer, length, inner). */
typedef struct {
    int64_t length, inner, chunk, strip, units, units_per_task;
    int opcode, type;
} reduce_params;

/* Operands: destination, source; for a norm also fp32 weight and bias, which may be null. */
typedef struct {
    int64_t rows, length, rows_per_task;
    int in_type, out_type, log, center;
    float eps;
} row_params;

/* Operands: panels (batch, ceil(n / PANEL), k, PANEL), matrix (batch, k, n). */
typedef struct {
    int64_t k, n, row, col, block_n;
    int type;
    walk batch;
} pack_params;

/* What follows a sum: activation(clamp(sum + bias + residual, low, high)). The bias is fp32, the
 * residual is laid out as the result is, and either may be null. Only products activate. */
typedef struct {
    int out_type, residual_type, activation, clamp;
    float low, high;
} ending;

/* Windows on three axes of an array whose channels are adjacent. `step` holds its strides: from
 * image to image, and along each axis. */
typedef struct {
    int64_t size[3], out[3], kernel[3], stride[3], dilation[3], before[3], step[4], taps, channels;
} window;

/* Operands: C, A, packed B, bias, residual. If `window` has taps, A's rows are those windows. */
typedef struct {
    int64_t m, n, k, lda, ldc, c_batch, bias_batch, b_row, b_panel, block_m, block_n, block_k;
    int a_type, b_type, rows_outer, prefetch;
    int pack; /* B is a plain matrix, and each task packs what it needs into its scratch */
    ending ending;
    window window;
    walk a_batch, b_batch;
} gemm_params;

/* Operands: result, x, a table, bias, residual. OP_MULTIPLY convolves each channel by itself with
 * a table of (taps, channels); OP_ADD divides by a table of counts; OP_MAXIMUM has none. */
typedef struct {
    int64_t pixels, pixels_per_task;
    int opcode, in_type;
    ending ending;
    window window;
} window_params;

/* Operands: result, x, transformed weights, bias, residual, and the weights as plain panels.
 * There are m tiles and n output channels; n and the input's channels are multiples of 8. */
enum { WINOGRAD_COLUMNS = 32 };
typedef struct {
    int64_t m, n, height, width, block_m, block_n;
    int in_type, weight_type;
    ending ending;
    window tiles;
} winograd_params;

/* Operands: result, then fp32 q (queries, depth), k (depth, keys), v (keys, width) and a mask
 * (queries, keys), which may be null. Only k and v may have a column stride other than 1. */
enum { ATTENTION_ROWS = 24 };
typedef struct {
    int64_t queries, keys, depth, width, block, row[5], col[5];
    int out_type, zero_nan;
    int replaces; /* the mask's items other than 0 stand in for the scores, and are not added */
    float scale;
    walk heads[5];
} attention_params;

typedef struct {
    void *primitive;
    int ids[MAX_OPERANDS];
    void *descriptors[MAX_OPERANDS];
    void *spare; /* a stream and memory objects, kept between calls */
} onednn_params;

/* Slot 0 is the arena and slot i the call's i-th array; in slot -1 the offset is an address. */
typedef struct {
    int64_t slot, offset;
} operand;

typedef struct {
    int kernel, count;
    int64_t tasks;
    const void *params;
    operand operands[MAX_OPERANDS];
} step;

typedef struct {
    int64_t length, arrays, arena_bytes, scratch_offset, scratch_bytes;
    int threads;
    const step *steps;
    const uint8_t *alignment_masks;
} plan;

/* `arrays` holds the addresses of ndarray objects. A null arena is allocated for the call.
 * `seconds`, unless null, receives each step's time. Returns a status. */
int ops_run(const plan *plan, const uintptr_t *arrays, uintptr_t arena, double *seconds);

/* Keeps each thread's arithmetic units busy, and returns the operations that they did. */
double ops_spin(int64_t rounds, int threads);

uintptr_t ops_array_data(uintptr_t array);
void ops_bind_onednn(void *engine, void **functions);
void ops_release(onednn_params *params);
/* Chooses the highest that the CPU has of: 0, portable kernels; 1, AVX2; 2, AVX-512 products. */
int ops_select(int highest);
int ops_default_threads(void);
int ops_thread_limit(void);
int ops_swap_threads(int threads);
void ops_stop_workers(void);
