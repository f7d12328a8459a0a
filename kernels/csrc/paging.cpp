// The Python binding for weights that are mapped from a file.
#include "paging.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;

namespace NYBBLE_MODULE {

void bind_paging(nb::module_& m) {
  auto checksums = [](Pool& pool, uintptr_t data, Index nbytes, Index block_bytes) {
    std::lock_guard lock(pool.submitting);
    return block_checksums(pool, reinterpret_cast<const uint8_t*>(data), nbytes, block_bytes);
  };
  m.def("block_checksums", checksums, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<ExpertPages> pages(m, "ExpertPages");
  pages.def("__init__", [](ExpertPages* self, uintptr_t data, Index expert_bytes, std::vector<uint64_t> checksums,
                           bool reads_ahead, std::function<void(Index)> repair) {
    new (self) ExpertPages(reinterpret_cast<const uint8_t*>(data), expert_bytes, checksums, reads_ahead, repair);
  });
  pages.def("lead", &ExpertPages::lead, nb::keep_alive<1, 2>());
  pages.def("distrust", &ExpertPages::distrust);
  pages.def_prop_ro("num_bytes_read", &ExpertPages::num_bytes_read);

  m.def("fetch_experts", [](Program& program, ExpertPages* pages, Rows routes) {
    program.append([=](Pool& pool, Index num_tokens) { pages->fetch(pool, routes, num_tokens); });
  });
}

}  // namespace NYBBLE_MODULE
