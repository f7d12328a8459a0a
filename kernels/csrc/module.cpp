// The Python binding. It is not linked against torch: tensors arrive as addresses, and
// nybble_kernels/cpu/backend.py has checked their types and shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "roofline.h"
#include "sampling.h"

namespace nb = nanobind;

namespace NYBBLE_MODULE {

using Address = uintptr_t;

template <class T>
T* at(Address address) { return reinterpret_cast<T*>(address); }

void repack(const Panels& w, Pool& pool, Address values, Address scales, Address zeros) {
  std::lock_guard lock(pool.submitting);
  pool.run(ceil_div(w.num_outputs, kLanes),
           [&](Index panel) { repack_panel(w, panel, at<uint8_t>(values), at<Half>(scales), at<Half>(zeros)); });
}

std::vector<int32_t> sample(Pool& pool, Rows logits, const std::vector<std::tuple<double, Index, double, double, double>>& draws) {
  std::lock_guard lock(pool.submitting);
  std::vector<int32_t> tokens(draws.size());
  pool.run(draws.size(), [&](Index row) {
    const auto& [temperature, top_k, top_p, min_p, uniform] = draws[row];
    tokens[row] = sample_row(logits[row], logits.width, {temperature, top_k, top_p, min_p, uniform});
  });
  return tokens;
}

void bind(nb::module_& m) {
  nb::set_leak_warnings(false);  // a model that lives until the process ends is no leak
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
  m.attr("ROW_PADDING") = kTilePanels * kLanes;
  m.def("supported_isas", &supported_isas);
  m.def("sample", &sample, without_gil);
  m.def("multiply_in_registers", &multiply_in_registers, without_gil);
  m.def("read_memory", [](Pool& pool, Address data, Index nbytes, int num_streams, Index ahead) {
    return read_memory(pool, at<uint8_t>(data), nbytes, num_streams, ahead);
  }, without_gil);

  nb::enum_<Format>(m, "Format")
      .value("fp32", Format::fp32).value("fp16", Format::fp16).value("bf16", Format::bf16)
      .value("int8", Format::int8).value("affine", Format::affine).value("codebook", Format::codebook);
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu).value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh).value("relu", Activation::relu);

  nb::class_<Pool>(m, "Pool").def(nb::init<int>());

  nb::class_<Rows>(m, "Rows").def("__init__", [](Rows* self, Address data, Index stride, Index width) {
    new (self) Rows{at<float>(data), stride, width};
  });

  nb::class_<Panels>(m, "Panels")
      .def("__init__", [](Panels* self, Format format, Index num_outputs, Index num_inputs, int bits, Index group_size, bool has_zeros,
                          Index weights_per_code) {
        new (self) Panels{format, num_outputs, num_inputs, bits, group_size, has_zeros, weights_per_code};
      })
      .def_prop_ro("nbytes", &Panels::nbytes)
      .def("place", [](Panels& w, Address data, Address bias) { w.data = at<uint8_t>(data), w.bias = at<float>(bias); })
      .def("set_table", [](Panels& w, Address values, Address rounded, float step, float offset) {
        set_table(w, at<float>(values), at<int8_t>(rounded), step, offset);
      })
      .def("repack", &repack, without_gil);

  nb::class_<Program>(m, "Program")
      .def(nb::init<>())
      .def("run", &Program::run, without_gil)
      .def("linear", &Program::linear)
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("activate", &Program::activate)
      .def("rotate", &Program::rotate)
      .def("embed", [](Program& p, Address ids, const Panels& table, Index first_id, Rows out) {
        p.embed(at<int32_t>(ids), table, first_id, out);
      })
      .def("prepare", [](Program& p, Rows x, Address gather, Address scale, Index hadamard, Rows out) {
        p.prepare(x, at<int32_t>(gather), at<float>(scale), hadamard, out);
      })
      .def("logit_rows", [](Program& p, Rows x, Address rows, Rows out) { p.logit_rows(x, at<int32_t>(rows), out); })
      .def("norm", [](Program& p, Rows x, Address weight, Address bias, Index span, float eps, bool center, Rows out) {
        p.norm(x, at<float>(weight), at<float>(bias), span, eps, center, out);
      })
      .def("rotary_angles", [](Program& p, Address positions, Address frequencies, float gain, Rows out) {
        p.rotary_angles(at<int32_t>(positions), at<float>(frequencies), gain, out);
      })
      .def("attention", [](Program& p, Rows q, Rows k, Rows v, Format format, Address keys, Address values, Index head_dim,
                           Address positions, Address slots, Address seq_starts, Address block_tables, Index table_stride,
                           float scale, Index window, Rows out) {
        p.attention({q, k, v, out, format, at<void>(keys), at<void>(values), head_dim, at<int32_t>(positions), at<int32_t>(slots),
                     at<int32_t>(seq_starts), at<int32_t>(block_tables), table_stride, scale, window});
      });
}

}  // namespace NYBBLE_MODULE

// NB_MODULE pastes its argument into names, so the macro has to be expanded first.
#define DEFINE_MODULE(name) NB_MODULE(name, m) { name::bind(m); }
DEFINE_MODULE(NYBBLE_MODULE)
