// The Python binding of the LoRA kernels.
#include "lora.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "program.h"

namespace nb = nanobind;

namespace NYBBLE_MODULE {

void bind_lora(nb::module_& m) {
  nb::class_<LoraRanks>(m, "LoraRanks")
      .def("__init__", [](LoraRanks* self, uintptr_t token_slots, uintptr_t ranks, Index num_projections) {
        new (self) LoraRanks{reinterpret_cast<const int32_t*>(token_slots), reinterpret_cast<const int32_t*>(ranks),
                             num_projections};
      });
  m.def("lora_products", [](Rows x, const std::vector<Index>& widths, Format format, uintptr_t a, uintptr_t b,
                            uintptr_t scales, Index max_rank, const LoraRanks& ranks, Rows out) {
    auto bind = [&](auto element) {
      using Element = decltype(element);
      const typename LoraProducts<Element>::Weights weights{reinterpret_cast<const Element*>(a),
                                                            reinterpret_cast<const Element*>(b),
                                                            reinterpret_cast<const float*>(scales), max_rank};
      return SideWork{LoraProducts<Element>(x, widths, weights, ranks, out)};
    };
    if (format == Format::int8) return bind(int8_t{});
    if (format == Format::fp32) return bind(float{});
    throw std::invalid_argument("Adapters are held in int8 or float32.");
  });
  m.def("lora_sum", [](const std::vector<Rows>& ys, Rows products, const LoraRanks& ranks, Rows out) {
    return RowOp{out.width, [=](Index row) { lora_sum_row(ys, products, ranks, out, row); }};
  });
  m.attr("LORA_PANEL") = kLoraPanel;
}

}  // namespace NYBBLE_MODULE
