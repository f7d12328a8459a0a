// The Python binding of the trellis search. It is compiled apart from module.cpp, with which it shares few headers.
#include "trellis_search.h"

#include <nanobind/nanobind.h>

namespace nb = nanobind;

namespace NYBBLE_MODULE {

void bind_trellis_search(nb::module_& m) {
  auto search = [](Pool& pool, Rows weights, Index num_rows, Rows scales, Index group_size, uintptr_t variances,
                   uintptr_t lower, int bits, int memory, uintptr_t subsets, int num_paths, uintptr_t symbols) {
    const TrellisProblem problem{weights,
                                 scales,
                                 num_rows,
                                 group_size,
                                 reinterpret_cast<const float*>(variances),
                                 reinterpret_cast<const float*>(lower),
                                 num_paths,
                                 reinterpret_cast<uint8_t*>(symbols)};
    const SearchCode code(bits, memory, reinterpret_cast<const int8_t*>(subsets));
    std::lock_guard lock(pool.submitting);
    TrellisSearch(problem, code).run(pool);
  };
  m.def("search_trellis", search, nb::call_guard<nb::gil_scoped_release>());
  m.attr("MOST_PATHS") = kMostPaths;
}

}  // namespace NYBBLE_MODULE
