/* Plans and stages, as Python writes them. cffi reads this file, so it has no includes or macros.
 * A field named for a size holds the index of one of the plan's numbers, which each call works out.
 * A uintptr_t is the address of a Python object, unless it says otherwise. */

/* Where a number comes from: an input's axis, its stride in items, one of its items, or a flag. */
enum source { READ_SIZE, READ_STRIDE, READ_ITEM, READ_CONTIGUOUS };
typedef struct {
    int number, source, input, index;
} reading;

/* A line of arithmetic on numbers. A guard has no result; a plan serves only calls that pass all.
 */
enum size_opcode {
    SIZE_ADD,
    SIZE_MULTIPLY,
    SIZE_DIVIDE,
    SIZE_MAXIMUM,
    GUARD_EQUAL,
    GUARD_UNEQUAL,
    GUARD_AT_LEAST
};
typedef struct {
    int opcode, a, b, result;
} size_line;

/* Slot 0 is the arena, where it lives from step `first` to step `last`; those come in the order of
 * their first steps. Slot i is the call's i-th array, and slot -1 is the memory at `address`. An
 * array that is `made` by a step in Python may be an output, or have a slot after the outputs. */
typedef struct {
    int slot, bytes, first, last, made;
    uintptr_t address;
} buffer;

/* Its sizes and then its strides are listed from `axes` on. With no dtype it is absent, or as an
 * input it is something that no plan can hold. */
typedef struct {
    uintptr_t dtype;
    int type, itemsize, ndim, axes, buffer, offset;
} operand;

/* The options of K_HOST and K_ONEDNN are Python functions. The second takes a tuple of the step's
 * sizes and gives a primitive, or None. The first takes such a tuple if there are sizes, and then
 * the operands, but for the first `results`, which it returns. An operand of dtype object stands
 * for an array of any shape.
 *
 * A run of `guarded` steps is skipped unless the alarm was raised since the run before: by a
 * kernel, or by an invalid operation in a primitive that comes just before it.
 *
 * A primitive runs once for each place along the first axis of the operands whose bits are set in
 * `batched`. The first operand is among those, if any is. */
typedef struct {
    int kernel, operand_count, operands, size_count, sizes, results, guarded, batched;
    uintptr_t options;
} step;

typedef struct {
    void *primitive;
    int count,
        ids[MAX_OPERANDS]; /* of the step's operands, then of the scratchpad if there is one */
    void *descriptors[MAX_OPERANDS];
    int64_t scratchpad_bytes;
    int threads;
    void *spare; /* a stream and memory objects, kept between calls */
} onednn_params;

typedef struct {
    int number_count, reading_count, line_count, buffer_count, step_count, inputs, outputs, slots,
        threads;
    const int64_t *numbers; /* the constants among them */
    const int *lists;       /* runs of indices of numbers */
    const reading *readings;
    const size_line *lines;
    const buffer *buffers;
    const operand *operands; /* the inputs, the outputs, and then those of the steps */
    const step *steps;
    void *spare; /* the binding of the latest call */
} plan;

/* What follows a stage's plan. The first `arguments` of its picks go to a node whose `results` are
 * put after the rest, and together they are the inputs of the next stage. */
enum sequel { RETURN, GO_ON, CALL, BRANCH, LOOP };
typedef struct {
    plan *plan;
    int sequel, arguments, results, carried, pick_count;
    const int *picks; /* indices into the inputs, the outputs and then `fixed`, a list */
    uintptr_t fixed, next, bodies[2];
    int64_t used; /* when it last began, on a clock that counts stages */
} stage;

/* Adds `run`, `drive` and `overlap` to a module that has the exceptions `BadIndex` and `Diverged`
 * and the context `QUIET`, and the function `check_for_stop`. Returns whether it failed. */
int ops_install(uintptr_t module);
void ops_release_plan(plan *plan);
/* Copies the numbers of the latest call, and returns whether there is one. */
int ops_latest_numbers(const plan *plan, int64_t *numbers);

/* Gives the inner loop of a ufunc's `types[index]` and its argument, or returns 0. */
int ops_ufunc_loop(uintptr_t ufunc, int index, uint64_t *found);

void ops_bind_onednn(void *engine, void **functions);
void ops_release_primitive(onednn_params *params);

/* glibc keeps freed blocks of up to 32 MB for the process. This hands them back. */
void ops_return_free_memory(void);

/* Keeps each thread's arithmetic units busy, and returns the operations that they did. */
double ops_spin(int64_t rounds, int threads);

/* Chooses the highest that the CPU has of: 0, portable kernels; 1, AVX2 or NEON; 2, also AVX-512
 * and dot products of bytes. Returns whether that is more than 0. */
int ops_select(int highest);
/* Whether the chosen form of a kernel is for AVX-512. */
int ops_is_wide(int kernel);

/* Called once, with how many CPUs the process may keep busy. */
void ops_begin_teams(int cpus);
int ops_default_threads(void);
int ops_thread_limit(void);
int ops_swap_threads(int threads);
void ops_stop_workers(void);
