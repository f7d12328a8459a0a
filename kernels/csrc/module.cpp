// The Python binding. It is not linked against torch: tensors arrive as addresses, and
// nybble_kernels/cpu/ has checked their types and shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "quantizing.h"
#include "roofline.h"
#include "sampling.h"

namespace nb = nanobind;

namespace NYBBLE_MODULE {

using Address = uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using DrawFields = std::tuple<double, Index, double, double, double>;  // a Draw, as Python's named tuple

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Fills the panels of `w` from the tensors of a weight.
void repack(const Panels& w, Pool& pool, Address values, Address scales, Address zeros, Address history) {
  std::lock_guard lock(pool.submitting);
  pool.run(ceil_div(w.num_outputs, kLanes), [&](Index panel) {
    repack_panel(w, panel, at<uint8_t>(values), at<Half>(scales), at<Half>(zeros), at<uint8_t>(history));
  });
}

// The same for a weight with two levels of scales.
void repack_with_superblocks(const Panels& w, Pool& pool, Address codes, Address scales, Address multipliers,
                             Address min_scales, Address min_multipliers) {
  std::lock_guard lock(pool.submitting);
  pool.run(w.num_panels(), [&](Index panel) {
    repack_superblocks(w, panel, at<uint8_t>(codes), {at<Half>(scales), at<int8_t>(multipliers)},
                       {at<Half>(min_scales), at<int8_t>(min_multipliers)});
  });
}

// Picks a token from each row of logits.
std::vector<int32_t> sample(Pool& pool, Rows logits, const std::vector<DrawFields>& draws) {
  std::lock_guard lock(pool.submitting);
  std::vector<int32_t> tokens(draws.size());
  pool.run(draws.size(), [&](Index row) {
    const auto& [temperature, top_k, top_p, min_p, uniform] = draws[row];
    tokens[row] = sample_row(logits[row], logits.width, {temperature, top_k, top_p, min_p, uniform});
  });
  return tokens;
}

// Finds the levels of each group of `weights`, whose rows are whole groups. `shares` is one such row.
void search_grid(Pool& pool, Rows weights, Index num_rows, Address shares, Index group_size, int bits, bool has_zeros,
                 bool signed_scales, const std::vector<float>& clips, Rows scales, Rows zeros) {
  std::lock_guard lock(pool.submitting);
  pool.for_rows(num_rows, weights.width, [&](Index row) {
    for (Index index = 0; index < scales.width; ++index) {
      const Group group{weights[row] + index * group_size, at<float>(shares) + index * group_size, group_size};
      const Levels levels =
          has_zeros ? search_asymmetric(group, bits, clips) : search_symmetric(group, bits, signed_scales, clips);
      scales[row][index] = levels.scale;
      zeros[row][index] = levels.zero;
    }
  });
}

// Rounds `weights` to their groups' levels, into packed rows of `row_bytes`.
void round_and_pack(Pool& pool, Rows weights, Index num_rows, Rows scales, Rows zeros, Index group_size, int bits,
                    Address packed, Index row_bytes) {
  std::lock_guard lock(pool.submitting);
  pool.for_rows(num_rows, weights.width, [&](Index row) {
    uint8_t* const packed_row = at<uint8_t>(packed) + row * row_bytes;
    round_and_pack_row(weights[row], weights.width, scales[row], zeros[row], group_size, bits, packed_row);
  });
}

// Multiplies each column of `weights` by its factor, if there are any, and rotates the rows.
void scale_and_rotate(Pool& pool, Rows weights, Index num_rows, Address factors, Index hadamard, Rows out) {
  std::lock_guard lock(pool.submitting);
  pool.for_rows(num_rows, out.width, [&](Index row) {
    prepare_row(weights[row], nullptr, at<float>(factors), hadamard, out[row], out.width);
  });
}

void bind_types(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("fp32", Format::fp32)
      .value("fp16", Format::fp16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("affine", Format::affine)
      .value("codebook", Format::codebook)
      .value("trellis", Format::trellis)
      .value("superblock", Format::superblock)
      .value("superblock_codebook", Format::superblock_codebook);
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("sigmoid", Activation::sigmoid);

  nb::class_<Pool>(m, "Pool").def(nb::init<int>());

  nb::class_<Rows>(m, "Rows").def("__init__", [](Rows* self, Address data, Index stride, Index width) {
    new (self) Rows{at<float>(data), stride, width};
  });
}

void bind_panels(nb::module_& m) {
  nb::class_<Panels> panels(m, "Panels");
  panels.def("__init__", [](Panels* self, Format format, Index num_outputs, Index num_inputs, int bits,
                            Index group_size, bool has_zeros, Index weights_per_code) {
    new (self) Panels{format, num_outputs, num_inputs, bits, group_size, has_zeros, weights_per_code};
  });
  panels.def_prop_ro("nbytes", &Panels::nbytes);
  panels.def_prop_ro("takes_int8", &Panels::takes_int8);
  panels.def("place", [](Panels& w, Address data, Address bias) {
    w.data = at<uint8_t>(data);
    w.bias = at<float>(bias);
  });
  panels.def("set_table", [](Panels& w, Address values, Address rounded, float step, float offset) {
    set_table(w, at<float>(values), at<int8_t>(rounded), step, offset);
  });
  panels.def("set_trellis", [](Panels& w, Address first, Address second, bool has_history) {
    set_trellis(w, at<uint8_t>(first), at<uint8_t>(second), has_history);
  });
  panels.def("read_codes", [](const Panels& w, Index first_row, Index num_rows, Address out) {
    const Index width = w.num_blocks() * kBlock;
    for (Index i = 0; i < num_rows; ++i) read_row_codes(w, first_row + i, at<uint8_t>(out) + i * width);
  });
  panels.def("repack", &repack, WithoutGil());
  panels.def("repack_superblocks", &repack_with_superblocks, WithoutGil());
}

void bind_row_ops(nb::module_& m) {
  nb::class_<RowOp>(m, "RowOp");
  m.def("add", &add_op);
  m.def("multiply", &multiply_op);
  m.def("scale", &scale_op);
  m.def("clamp", &clamp_op);
  m.def("soft_cap", &soft_cap_op);
  m.def("concat", &concat_op);
  m.def("combine", &combine_op);
  m.def("mean_square", &mean_square_op);
  m.def("rotate", &rotate_op);
  m.def("clamped_swiglu", &clamped_swiglu_op);
  m.def("activate", &activate_op, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  m.def("embed", [](Address ids, const Panels& table, Index first_id, Rows out) {
    return embed_op(at<int32_t>(ids), table, first_id, out);
  });
  m.def("prepare", [](Rows x, Address gather, Address scale, Index hadamard, Rows out) {
    return prepare_op(x, at<int32_t>(gather), at<float>(scale), hadamard, out);
  });
  m.def("norm", [](Rows x, Address weight, Address bias, Index span, float eps, bool center, Rows out) {
    return norm_op(x, at<float>(weight), at<float>(bias), span, eps, center, out);
  });
  m.def("split_norm", [](Rows x, Rows mean_square, Address weight, float eps, Rows out) {
    return split_norm_op(x, mean_square, at<float>(weight), eps, out);
  });
  m.def("scale_by_position", [](Rows x, Address positions, float beta, Index period, Rows out) {
    return scale_by_position_op(x, at<int32_t>(positions), beta, period, out);
  });
  m.def("route", [](Rows logits, bool is_softmax, Index top_k, bool normalize, float scale, Index num_groups,
                    Index top_groups, Address selection_bias, Address expert_scales, Rows out) {
    const float *bias = at<float>(selection_bias), *scales = at<float>(expert_scales);
    return route_op(logits, {is_softmax, top_k, normalize, scale, num_groups, top_groups, bias, scales}, out);
  });
  m.def("rotary_angles", [](Address positions, Address frequencies, float gain, Rows out) {
    return rotary_angles_op(at<int32_t>(positions), at<float>(frequencies), gain, out);
  });
}

void bind_program(nb::module_& m) {
  nb::class_<SideWork>(m, "SideWork").def(nb::init<>());
  nb::class_<MatmulTarget>(m, "MatmulTarget").def(nb::init<const Panels&, Rows>());
  nb::class_<ExpertLinear>(m, "ExpertLinear").def(nb::init<Rows, const Panels&, Index, bool, Rows, Rows>());

  nb::class_<Program> program(m, "Program");
  program.def(nb::init<>());
  program.def("run", &Program::run, WithoutGil());
  program.def("row_ops", &Program::row_ops);
  program.def("float_linear", &Program::float_linear);
  program.def("int8_linears", &Program::int8_linears);
  program.def("side_work", &Program::side_work);
  program.def("expert_linears", &Program::expert_linears);
  program.def("logit_rows",
              [](Program& p, Rows x, Address rows, Rows out) { p.logit_rows(x, at<int32_t>(rows), out); });
  program.def("attention",
              [](Program& p, Rows q, Rows k, Rows v, Format format, Address keys, Address values, Index num_kv_heads,
                 Index head_dim, Address positions, Address slots, Address seq_starts, Address block_tables,
                 Index table_stride, float scale, Index window, Address sinks, float soft_cap, Rows out) {
                p.attention({q, k, v, out, format, at<void>(keys), at<void>(values), num_kv_heads, head_dim,
                             at<int32_t>(positions), at<int32_t>(slots), at<int32_t>(seq_starts),
                             at<int32_t>(block_tables), table_stride, scale, window, at<float>(sinks), soft_cap});
              });
}

void bind_hybrid_ops(nb::module_& m);      // in hybrid_ops.cpp
void bind_lora(nb::module_& m);            // in lora.cpp
void bind_paging(nb::module_& m);          // in paging.cpp
void bind_trellis_search(nb::module_& m);  // in trellis_search.cpp

void bind(nb::module_& m) {
  nb::set_leak_warnings(false);  // a model that lives until the process ends is no leak
  bind_types(m);
  bind_panels(m);
  bind_row_ops(m);
  bind_program(m);
  bind_hybrid_ops(m);
  bind_lora(m);
  bind_paging(m);
  bind_trellis_search(m);

  m.attr("ROW_PADDING") = kTilePanels * kLanes;
  m.attr("MAX_TARGETS") = kMaxTargets;
  m.attr("PREFETCH_BYTES") = kPrefetchBytes;
  m.def("supported_isas", &supported_isas);
  m.def("sample", &sample, WithoutGil());
  m.def("search_grid", &search_grid, WithoutGil());
  m.def("round_and_pack", &round_and_pack, WithoutGil());
  m.def("scale_and_rotate", &scale_and_rotate, WithoutGil());
  m.def("multiply_in_registers", &multiply_in_registers, WithoutGil());
  auto read_at = [](Pool& pool, Address data, Index nbytes, int num_streams, Index prefetch_bytes) {
    return read_memory(pool, at<uint8_t>(data), nbytes, num_streams, prefetch_bytes);
  };
  m.def("read_memory", read_at, WithoutGil());
}

}  // namespace NYBBLE_MODULE

// NB_MODULE pastes its argument into names, so the macro has to be expanded first.
#define DEFINE_MODULE(name) \
  NB_MODULE(name, m) { name::bind(m); }
DEFINE_MODULE(NYBBLE_MODULE)
