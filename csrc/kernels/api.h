/* What Python says to a kernel: its operands, by the names here, and its options. Whatever follows
 * from shapes and strides the kernel works out for itself, when a call binds its sizes.
 * cffi reads this file, so it has no includes or macros. */

enum { MAX_DIMS = 12, MAX_OPERANDS = 16, REGISTERS = 96, PANEL = 16 };

/* Items in a task: a few microseconds of work, about what it costs to hand it to another thread. */
enum { GRAIN = 16384 };

enum kernel {
    K_HOST, /* this and the next are the runtime's */
    K_ONEDNN,
    K_SIZES,
    K_COPY,
    K_MAP,
    K_SOFTMAX,
    K_NORM,
    K_CROSS,
    K_PACK,
    K_GEMM,
    K_MATVEC,
    K_CONV,
    K_ATTENTION,
    K_RECURRENCE,
    K_WINDOW,
    K_WINOGRAD,
    K_NARROW,
    K_ARANGE,
    K_TAKE,
    K_FLAT_INDEX,
    K_SCATTER,
    K_CUMSUM,
    K_SEARCH,
    K_LOOKOUT,
    K_INTEGER,
    K_BYTE_WINDOW,
    K_EXTREMES,
    K_SPREAD,
    K_SPANS,
    KERNELS
};
enum type {
    T_F32,
    T_BF16,
    T_F16,
    T_BOOL,
    T_U8,
    T_I8,
    T_U16,
    T_I16,
    T_U32,
    T_I32,
    T_U64,
    T_I64,
    T_F64,
    T_C128,
    T_OTHER,
    TYPES
};
enum opcode {
    OP_NONE,
    OP_FILL,
    OP_CAST,
    OP_UFUNC, /* one of NumPy's own inner loops */
    OP_SELECT,
    OP_NEGATE,
    OP_ABS,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_MAXIMUM,
    OP_MINIMUM,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_BITWISE_AND,
    OP_BITWISE_OR,
    OP_BITWISE_XOR,
    OP_RELU,
    OP_LEAKY_RELU,
    OP_HARD_SWISH, /* a * clamp((a + b) * c, 0, 1) */
    OP_ROUND_BF16,
    OP_ROUND_F16,
    OP_RINT,
    OP_FLOOR,
    OP_CEIL,
    OP_SNAP, /* the nearest integer from b to c, or b for NaN */
    /* Two operations on one trip through memory: (a first b) second c, each rounded. */
    OP_ADD_ADD,
    OP_ADD_SUBTRACT,
    OP_ADD_MULTIPLY,
    OP_SUBTRACT_ADD,
    OP_SUBTRACT_SUBTRACT,
    OP_SUBTRACT_MULTIPLY,
    OP_MULTIPLY_ADD,
    OP_MULTIPLY_SUBTRACT,
    OP_MULTIPLY_MULTIPLY,
    OP_MULTIPLY_DEDUCT, /* c - a * b */
    /* From here on, the arithmetic takes longer than reading and writing. */
    OP_DIVIDE,
    OP_SUBTRACT_DIVIDE,
    OP_SQRT,
    OP_EXP,
    OP_LOG,
    OP_TANH,
    OP_SIGMOID,
    OP_SOFTPLUS,
    OP_ERF,
    OP_GELU,
    OP_GELU_TANH,
    OP_CANCELLING_GELU,
    OP_CANCELLING_GELU_TANH,
    OP_SILU,
    OP_EXPM1,
    OP_SIN,
    OP_COS,
    OPCODES
};

/* Whether loops.h has the operation for a type, and a reduction by it. */
int ops_has_loop(int type, int opcode);
int ops_has_fold(int type, int opcode);

/* Writes the step's sizes into a dense int64 array. */
enum { SIZES_OUT };

/* Writes 0, 1, 2 ... into a dense int64 vector. */
enum { ARANGE_OUT };

/* Two tensors of one shape, with the axes in the order that `out` has in memory. */
enum { COPY_OUT, COPY_X };

/* All have one shape, as for a copy. The inputs follow `out`, and start in the first registers.
 * A `reduction` combines the items along each axis on which `out` has no stride. It does so in as
 * many parts as the step's first size says, whose results lie its second size apart. */
enum { MAP_OUT, MAP_INPUTS };
typedef struct {
    uint8_t opcode, type, from; /* `from` is for a cast */
    uint8_t arity, dst, source[3], dst_bytes, source_bytes[3];
    uint64_t data[2]; /* the item that fills; or a ufunc's loop and its argument */
} instruction;
typedef struct {
    int constants, length, result, registers, widest; /* code starts with `constants` fills */
    int reduction;
    uint64_t identity;
    instruction code[];
} map_options;

/* numpy.take into a dense `out`. */
enum { TAKE_OUT, TAKE_X, TAKE_INDICES };
typedef struct {
    int axis;
} take_options;

/* All have one shape, and `out` is dense int64. The step has a size for each array of indices. */
enum { FLAT_INDEX_OUT, FLAT_INDEX_INDICES };

/* Updates rows of the dense matrix `out` from a dense row for each index. OP_NONE replaces them;
 * other opcodes combine. */
enum { SCATTER_OUT, SCATTER_INDICES, SCATTER_UPDATES };
typedef struct {
    int opcode;
} scatter_options;

/* Dense (outer, length, inner), of fp32, float64, int32 or int64. */
enum { CUMSUM_OUT, CUMSUM_X };

/* Where the first OP_MAXIMUM or OP_MINIMUM, or NaN, is in each row of a dense matrix. */
enum { SEARCH_OUT, SEARCH_X };
typedef struct {
    int opcode;
} search_options;

/* Raises the alarm if any item of a dense fp32 or bf16 vector is NaN or out of bounds. */
enum { LOOKOUT_X };
typedef struct {
    float low, high;
} lookout_options;

/* Dense matrices, and dense fp32 rows that may be absent. */
enum { SOFTMAX_OUT, SOFTMAX_X };
enum { NORM_OUT, NORM_X, NORM_WEIGHT, NORM_BIAS };
typedef struct {
    int log;
    int zero_nan; /* a row that would be NaN is zeros */
} softmax_options;
typedef struct {
    int center;
    float eps;
} norm_options;

/* Dense (rows, 3). */
enum { CROSS_OUT, CROSS_A, CROSS_B };

/* A matrix (..., k, n) to panels (..., ceil(n / PANEL), k, PANEL). */
enum { PACK_OUT, PACK_X };

/* What follows a sum: activation(clamp(sum + bias + residual, low, high)) * gate. The activation's
 * other operands are `constants`, and if it `rescales` it ends with * scale + shift. The bias is
 * fp32; the residual and the gate have the result's shape. Only products gate, and only they
 * activate a result that is not fp32. */
typedef struct {
    int activation, clamp, rescales;
    float low, high, constants[2], scale, shift;
} ending;

/* Weights as codes of 4 or 8 `bits`: (code - zero) * scale. A panel has a record for each `block`
 * of its `terms`, a multiple of 8: PANEL scales; PANEL zero points, unless their type is T_OTHER
 * and they are the middle code; then the codes as (words, PANEL), the first in a word's low bits.
 * Such panels are (..., panels, blocks, record), and counted in units of two bytes.
 * With a `span`, A is not fp32 but what K_SPANS makes of it. */
typedef struct {
    int64_t bits, block, terms;
    int scale_type, zero_type, span;
} coding;

/* For each span of a row of x: int8 steps of its largest magnitude / 127, in the order that the
 * codes are unpacked; then in fp32 that step, and the sum of the bytes. */
enum { MOST_SPAN = 32 };
enum { SPANS_OUT, SPANS_X };
typedef coding spans_options;

/* Stacks of matrices with one shape of stack. B is a matrix, or panels if it has one more axis.
 * The residual may be the very same view as `out`. */
enum { GEMM_OUT, GEMM_A, GEMM_B, GEMM_BIAS, GEMM_RESIDUAL, GEMM_GATE };
typedef struct {
    ending ending;
    coding coding;
} gemm_options;

/* Stacks with one shape of stack, of fp32 or float64 matrices whose rows are dense. The vector is
 * one row. If it `mixes` the matrix's rows, each row of `out` is the sum over a part of them; or
 * else the one row of `out` has the vector's product with each. */
enum { MATVEC_OUT, MATVEC_MATRIX, MATVEC_VECTOR };
typedef struct {
    int mixes;
} matvec_options;

/* The sizes of a step that slides windows over x: (images, channels, three axes), channels last. */
typedef struct {
    int64_t out[3], kernel[3], stride[3], dilation[3], before[3], after[3];
} geometry;

/* A product whose rows are windows: `out` is (groups, pixels, channels of a group). */
enum { CONV_OUT, CONV_X, CONV_PANELS, CONV_BIAS, CONV_RESIDUAL };
typedef gemm_options conv_options;

/* `out` is (pixels, channels). OP_MULTIPLY convolves each channel by itself, with fp32 weights
 * (taps, channels); OP_ADD takes means, and OP_MAXIMUM maxima. */
enum { WINDOW_OUT, WINDOW_X, WINDOW_WEIGHTS, WINDOW_BIAS, WINDOW_RESIDUAL };
typedef struct {
    int opcode, count_padding;
    ending ending;
} window_options;

/* A convolution whose groups have at most NARROW_OUTPUTS outputs. `out` is (pixels, channels), x is
 * fp32, and so are the weights: (groups, taps, channels of a group, NARROW_OUTPUTS). */
enum { NARROW_OUTPUTS = 8 };
enum { NARROW_OUT, NARROW_X, NARROW_WEIGHTS, NARROW_BIAS, NARROW_RESIDUAL };
typedef ending narrow_options;

/* `out` is (pixels, channels), and both counts of channels are multiples of 8. The weights come as
 * plain panels, and also transformed, as fp32 `points` of (panel, 36, channel, PANEL). */
enum {
    WINOGRAD_OUT,
    WINOGRAD_X,
    WINOGRAD_POINTS,
    WINOGRAD_BIAS,
    WINOGRAD_RESIDUAL,
    WINOGRAD_PANELS
};
typedef ending winograd_options;

/* Stacks with one shape of stack, of q (queries, depth), k (depth, keys) and v (keys, width) of one
 * type, and maybe an fp32 mask (queries, keys). Only k and v may have a column stride other than 1.
 */
enum { ATTENTION_OUT, ATTENTION_Q, ATTENTION_K, ATTENTION_V, ATTENTION_MASK };
typedef struct {
    int zero_nan;
    int replaces; /* the mask's items other than 0 stand in for the scores, and are not added */
    float q_scale, k_scale, scale; /* of each operand, and of their product */
} attention_options;

/* All are dense, and but for the panels and the int64 lengths, fp32. y is (steps, batch, ways,
 * size), and states are (ways, batch, size). The input's `shares` of the gates are (ways, steps,
 * batch, gates * size), and the state's weights are panels of (ways, gates, size, size). One gate
 * makes a plain layer, three a GRU and four an LSTM. A GRU that has a bias resets last.
 * The kernel works in zeroed `states` of (3 * ways * batch, size or more, in whole panels), and
 * counts its `meetings` in (ways, 8) int64 zeros. */
enum {
    RECURRENCE_Y,
    RECURRENCE_H,
    RECURRENCE_C,
    RECURRENCE_STATES,
    RECURRENCE_MEETINGS,
    RECURRENCE_SHARES,
    RECURRENCE_PANELS,
    RECURRENCE_BIAS,
    RECURRENCE_PEEPHOLES,
    RECURRENCE_LENGTHS,
    RECURRENCE_FIRST_H,
    RECURRENCE_FIRST_C
};
typedef struct {
    int backwards; /* a second way always is */
} recurrence_options;

/* Int8 weights for PANEL columns: this, and at the end 128 bytes for each 8 terms, as (2, PANEL,
 * 4). Where pairs of products are summed in 16 bits, these octets are sorted by their `order`:
 * first those where no sum of two pairs can saturate, up to `fours`; then those where no pair can.
 */
typedef struct {
    int32_t sums[PANEL];
    int32_t fours, twos;
    uint16_t order[];
} byte_panel;
int ops_sums_pairs(void);

/* The exact sums of (x - x_zero)(w - w_zero) over windows of bytes; `out` is (pixels, channels).
 * The weights are (groups, panels, bytes), less 128 if they were unsigned. w_zero and the scale
 * have an item for each channel, or a stride of 0. The bias is int32 or fp32.
 * Without a scale the result is the sums. Otherwise it is, in this order:
 *     y = ((sums + int32 bias) * scale + fp32 bias) / divisor
 *     y = snap(y, step_low, step_low + 255) * step, if there is a step
 *     y += an fp32 residual, or (one of bytes - residual_zero) * residual_scale
 *     the ending, which activates only an fp32 result
 *     for a result of bytes, y * factor, rounded, plus `zero`, saturated */
enum {
    INTEGER_OUT,
    INTEGER_X,
    INTEGER_WEIGHTS,
    INTEGER_X_ZERO,
    INTEGER_W_ZERO,
    INTEGER_SCALE,
    INTEGER_BIAS,
    INTEGER_RESIDUAL
};
typedef struct {
    float divisor, step, step_low, residual_scale, factor;
    int residual_zero, zero;
    ending ending;
} integer_options;

/* The same for each channel by itself. The weights, less their zero points, are int16: (pairs of
 * taps, channels, 2). Without weights, each window's maximum. */
enum {
    BYTE_WINDOW_OUT,
    BYTE_WINDOW_X,
    BYTE_WINDOW_WEIGHTS,
    BYTE_WINDOW_X_ZERO,
    BYTE_WINDOW_W_ZERO,
    BYTE_WINDOW_SCALE,
    BYTE_WINDOW_BIAS,
    BYTE_WINDOW_RESIDUAL
};
typedef integer_options byte_window_options;

/* A dense fp32 vector as uint8, with the scale and zero point that fit its range and 0. The
 * extremes have room for (MOST_PARTS, 2). */
enum { MOST_PARTS = 64 };
enum { EXTREMES_OUT, EXTREMES_X };
enum { SPREAD_OUT, SPREAD_X, SPREAD_EXTREMES, SPREAD_SCALE, SPREAD_ZERO };
