// The routines of each format, in the order of formats/format.h.

#define PEERD_ROUTINES(name, type) {name, multiply_gguf<type>, unpack_gguf<type>},

constexpr FormatRoutines kFormatRoutines[] = {
    {"float32", multiply_plain<Float32Reader>, unpack_plain<Float32Reader>},
    {"float16", multiply_plain<Float16Reader>, unpack_plain<Float16Reader>},
    {"bfloat16", multiply_compact, unpack_compact},
    {"int8", multiply_quantized<Int8Reader>, unpack_quantized<Int8Reader>, quantize_int8},
    {"int4", multiply_quantized<Int4Reader>, unpack_quantized<Int4Reader>, quantize_int4},
    {"mxfp4", multiply_mx, unpack_mx},
    PEERD_ROUTINES("mxfp4-int8", kMxfp4) PEERD_GGUF_TYPES(PEERD_ROUTINES)};
static_assert(match_formats(kFormatRoutines), "each format needs its routines, in the same order");
