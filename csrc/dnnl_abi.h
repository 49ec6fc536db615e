/* The part of oneDNN 3's C API that we call, so that building needs none of its headers.
 * A test compiles the constants and functions against the real ones. */

/* Types */
typedef unsigned dnnl_status_t, dnnl_engine_kind_t, dnnl_data_type_t, dnnl_format_tag_t,
    dnnl_prop_kind_t, dnnl_alg_kind_t, dnnl_query_t, dnnl_scratchpad_mode_t, dnnl_fpmath_mode_t,
    dnnl_cpu_isa_t, dnnl_rnn_direction_t, dnnl_format_kind_t;
typedef struct {
    int major, minor, patch;
    const char *hash;
    unsigned cpu_runtime, gpu_runtime;
} dnnl_version_t;
typedef struct {
    int arg;
    struct dnnl_memory *memory;
} dnnl_exec_arg_t;

/* Constants */
enum {
    dnnl_out_of_memory = 1,
    dnnl_cpu = 1,
    DNNL_RUNTIME_SEQ = 1,
    DNNL_RUNTIME_OMP = 2,
    dnnl_bf16 = 2,
    dnnl_f32 = 3,
    dnnl_s32 = 4,
    dnnl_s8 = 5,
    dnnl_u8 = 6,
    dnnl_format_tag_any = 1,
    dnnl_OIhw8i8o = 107,
    dnnl_forward_training = 64,
    dnnl_forward_inference = 96,
    dnnl_scratchpad_mode_user = 1,
    dnnl_fpmath_mode_strict = 0,
    dnnl_use_scale = 2,
    dnnl_use_shift = 4,
    dnnl_query_impl_info_str = 8,
    dnnl_query_exec_arg_md = 255,
    dnnl_query_strides = 14,
    dnnl_query_padded_dims = 260,
    dnnl_query_format_kind = 262,
    dnnl_query_inner_nblks_s32 = 263,
    dnnl_query_inner_blks = 264,
    dnnl_query_inner_idxs = 265,
    dnnl_blocked = 2,

    dnnl_eltwise_relu = 32,
    dnnl_eltwise_tanh = 33,
    dnnl_eltwise_elu = 34,
    dnnl_eltwise_abs = 36,
    dnnl_eltwise_sqrt = 37,
    dnnl_eltwise_soft_relu = 39,
    dnnl_eltwise_logistic = 41,
    dnnl_eltwise_exp = 42,
    dnnl_eltwise_gelu_tanh = 43,
    dnnl_eltwise_swish = 44,
    dnnl_eltwise_log = 45,
    dnnl_eltwise_clip = 46,
    dnnl_eltwise_gelu_erf = 49,
    dnnl_eltwise_hardswish = 52,
    dnnl_binary_add = 131056,
    dnnl_binary_mul = 131057,
    dnnl_binary_max = 131058,
    dnnl_binary_min = 131059,
    dnnl_binary_div = 131060,
    dnnl_binary_sub = 131061,
    dnnl_binary_le = 131064,
    dnnl_binary_lt = 131065,
    dnnl_binary_eq = 131066,
    dnnl_binary_ne = 131067,
    dnnl_reduction_max = 196594,
    dnnl_reduction_min = 196595,
    dnnl_reduction_sum = 196596,
    dnnl_softmax_accurate = 196608,
    dnnl_softmax_log = 196609,
    dnnl_convolution_direct = 1,
    dnnl_deconvolution_direct = 10,
    dnnl_resampling_nearest = 196592,
    dnnl_resampling_linear = 196593,
    dnnl_unidirectional_left2right = 1,
    dnnl_unidirectional_right2left = 2,
    dnnl_bidirectional_concat = 3,
    dnnl_use_global_stats = 1,
    dnnl_pooling_max = 511,
    dnnl_pooling_avg_include_padding = 767,
    dnnl_pooling_avg_exclude_padding = 1023,

    DNNL_ARG_SRC = 1,
    DNNL_ARG_SRC_1 = 2,
    DNNL_ARG_SRC_ITER = 2,
    DNNL_ARG_SRC_ITER_C = 3,
    DNNL_ARG_DST = 17,
    DNNL_ARG_DST_ITER = 18,
    DNNL_ARG_DST_ITER_C = 19,
    DNNL_ARG_WEIGHTS = 33,
    DNNL_ARG_WEIGHTS_ITER = 34,
    DNNL_ARG_WEIGHTS_PEEPHOLE = 35,
    DNNL_ARG_BIAS = 41,
    DNNL_ARG_MEAN = 49,
    DNNL_ARG_VARIANCE = 50,
    DNNL_ARG_SCALE = 51,
    DNNL_ARG_SHIFT = 52,
    DNNL_ARG_SCRATCHPAD = 80,
    DNNL_ARG_ATTR_SCALES = 4096,
    DNNL_ARG_ATTR_MULTIPLE_POST_OP_BASE = 32768
};

/* Functions */
typedef struct dnnl_engine *dnnl_engine_t;
typedef struct dnnl_stream *dnnl_stream_t;
typedef struct dnnl_memory *dnnl_memory_t;
typedef struct dnnl_memory_desc *md_t;
typedef const struct dnnl_memory_desc *md_in;
typedef struct dnnl_primitive_desc *pd_t;
typedef const struct dnnl_primitive_desc *pd_in;
typedef struct dnnl_primitive_attr *attr_t;
typedef const struct dnnl_primitive_attr *attr_in;
typedef const int64_t *dims_in;

const dnnl_version_t *dnnl_version(void);
dnnl_cpu_isa_t dnnl_get_effective_cpu_isa(void);
const char *dnnl_cpu_isa2str(dnnl_cpu_isa_t);
const char *dnnl_status2str(dnnl_status_t);
dnnl_status_t dnnl_set_primitive_cache_capacity(int);
dnnl_status_t dnnl_engine_create(dnnl_engine_t *, dnnl_engine_kind_t, size_t);
dnnl_status_t dnnl_stream_create(dnnl_stream_t *, dnnl_engine_t, unsigned);
dnnl_status_t dnnl_stream_destroy(dnnl_stream_t);
dnnl_status_t dnnl_memory_create(dnnl_memory_t *, md_in, dnnl_engine_t, void *);
dnnl_status_t dnnl_memory_set_data_handle(dnnl_memory_t, void *);
dnnl_status_t dnnl_memory_destroy(dnnl_memory_t);

dnnl_status_t dnnl_memory_desc_create_with_strides(md_t *, int, dims_in, dnnl_data_type_t, dims_in);
dnnl_status_t dnnl_memory_desc_create_with_tag(md_t *, int, dims_in, dnnl_data_type_t,
                                               dnnl_format_tag_t);
dnnl_status_t dnnl_memory_desc_clone(md_t *, md_in);
dnnl_status_t dnnl_memory_desc_destroy(md_t);
dnnl_status_t dnnl_memory_desc_query(md_in, dnnl_query_t, void *);
int dnnl_memory_desc_equal(md_in, md_in);
size_t dnnl_memory_desc_get_size(md_in);

dnnl_status_t dnnl_primitive_attr_create(attr_t *);
dnnl_status_t dnnl_primitive_attr_destroy(attr_t);
dnnl_status_t dnnl_primitive_attr_set_scratchpad_mode(attr_t, dnnl_scratchpad_mode_t);
dnnl_status_t dnnl_primitive_attr_set_fpmath_mode(attr_t, dnnl_fpmath_mode_t);
dnnl_status_t dnnl_primitive_attr_set_scales_mask(attr_t, int, int);
dnnl_status_t dnnl_primitive_attr_set_post_ops(attr_t, const struct dnnl_post_ops *);
dnnl_status_t dnnl_post_ops_create(struct dnnl_post_ops **);
dnnl_status_t dnnl_post_ops_destroy(struct dnnl_post_ops *);
dnnl_status_t dnnl_post_ops_append_eltwise(struct dnnl_post_ops *, dnnl_alg_kind_t, float, float);
dnnl_status_t dnnl_post_ops_append_binary(struct dnnl_post_ops *, dnnl_alg_kind_t, md_in);

dnnl_status_t dnnl_primitive_desc_query(pd_in, dnnl_query_t, int, void *);
md_in dnnl_primitive_desc_query_md(pd_in, dnnl_query_t, int);
dnnl_status_t dnnl_primitive_desc_destroy(pd_t);
dnnl_status_t dnnl_primitive_create(struct dnnl_primitive **, pd_in);
dnnl_status_t dnnl_primitive_destroy(struct dnnl_primitive *);
dnnl_status_t dnnl_primitive_execute(const struct dnnl_primitive *, dnnl_stream_t, int,
                                     const dnnl_exec_arg_t *);

dnnl_status_t dnnl_reorder_primitive_desc_create(pd_t *, md_in, dnnl_engine_t, md_in, dnnl_engine_t,
                                                 attr_in);
dnnl_status_t dnnl_eltwise_forward_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_prop_kind_t,
                                                         dnnl_alg_kind_t, md_in, md_in, float,
                                                         float, attr_in);
dnnl_status_t dnnl_binary_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_alg_kind_t, md_in,
                                                md_in, md_in, attr_in);
dnnl_status_t dnnl_matmul_primitive_desc_create(pd_t *, dnnl_engine_t, md_in, md_in, md_in, md_in,
                                                attr_in);
dnnl_status_t dnnl_softmax_forward_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_prop_kind_t,
                                                         dnnl_alg_kind_t, md_in, md_in, int,
                                                         attr_in);
dnnl_status_t dnnl_layer_normalization_forward_primitive_desc_create(pd_t *, dnnl_engine_t,
                                                                     dnnl_prop_kind_t, md_in, md_in,
                                                                     md_in, float, unsigned,
                                                                     attr_in);
dnnl_status_t dnnl_reduction_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_alg_kind_t, md_in,
                                                   md_in, float, float, attr_in);
dnnl_status_t dnnl_convolution_forward_primitive_desc_create(pd_t *, dnnl_engine_t,
                                                             dnnl_prop_kind_t, dnnl_alg_kind_t,
                                                             md_in, md_in, md_in, md_in, dims_in,
                                                             dims_in, dims_in, dims_in, attr_in);
dnnl_status_t dnnl_pooling_forward_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_prop_kind_t,
                                                         dnnl_alg_kind_t, md_in, md_in, dims_in,
                                                         dims_in, dims_in, dims_in, dims_in,
                                                         attr_in);
dnnl_status_t dnnl_deconvolution_forward_primitive_desc_create(pd_t *, dnnl_engine_t,
                                                               dnnl_prop_kind_t, dnnl_alg_kind_t,
                                                               md_in, md_in, md_in, md_in, dims_in,
                                                               dims_in, dims_in, dims_in, attr_in);
dnnl_status_t dnnl_resampling_forward_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_prop_kind_t,
                                                            dnnl_alg_kind_t, const float *, md_in,
                                                            md_in, attr_in);
dnnl_status_t dnnl_vanilla_rnn_forward_primitive_desc_create(pd_t *, dnnl_engine_t,
                                                             dnnl_prop_kind_t, dnnl_alg_kind_t,
                                                             dnnl_rnn_direction_t, md_in, md_in,
                                                             md_in, md_in, md_in, md_in, md_in,
                                                             unsigned, float, float, attr_in);
dnnl_status_t dnnl_gru_forward_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_prop_kind_t,
                                                     dnnl_rnn_direction_t, md_in, md_in, md_in,
                                                     md_in, md_in, md_in, md_in, unsigned, attr_in);
dnnl_status_t dnnl_lbr_gru_forward_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_prop_kind_t,
                                                         dnnl_rnn_direction_t, md_in, md_in, md_in,
                                                         md_in, md_in, md_in, md_in, unsigned,
                                                         attr_in);
dnnl_status_t dnnl_lstm_forward_primitive_desc_create(pd_t *, dnnl_engine_t, dnnl_prop_kind_t,
                                                      dnnl_rnn_direction_t, md_in, md_in, md_in,
                                                      md_in, md_in, md_in, md_in, md_in, md_in,
                                                      md_in, md_in, unsigned, attr_in);
