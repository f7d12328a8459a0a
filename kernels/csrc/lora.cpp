// The Python binding of the LoRA kernel.
#include "lora.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "program.h"

namespace nb = nanobind;

namespace NYBBLE_MODULE {

void bind_lora(nb::module_& m) {
  auto add_lora = [](Program& program, Rows x, const std::vector<Rows>& ys, Rows out, Format format, uintptr_t a,
                     uintptr_t b, uintptr_t scales, uintptr_t ranks, Index max_rank, uintptr_t token_slots) {
    auto append = [&](auto element) {
      using Element = decltype(element);
      const LoraSlots<Element> slots{reinterpret_cast<const Element*>(a), reinterpret_cast<const Element*>(b),
                                     reinterpret_cast<const float*>(scales), reinterpret_cast<const int32_t*>(ranks),
                                     max_rank};
      program.append(AddLora<Element>(x, ys, out, slots, reinterpret_cast<const int32_t*>(token_slots)));
    };
    if (format == Format::int8) return append(int8_t{});
    if (format == Format::fp32) return append(float{});
    throw std::invalid_argument("Adapters are held in int8 or float32.");
  };
  m.def("add_lora", add_lora);
  m.attr("LORA_PANEL") = kLoraPanel;
}

}  // namespace NYBBLE_MODULE
